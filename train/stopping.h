// Knows whether a job is to stop before its run's end, and why.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "engine/evaluator.h"

namespace deeppipe {

// A period of 0 never comes.
inline bool IsDue(int64_t step, int64_t every) { return every > 0 && step % every == 0; }
inline bool MinutesPassed(std::chrono::steady_clock::time_point since, double minutes) {
  return minutes > 0 &&
         std::chrono::steady_clock::now() - since >= std::chrono::duration<double>(60 * minutes);
}

class Stopping {
 public:
  Stopping(std::function<bool()> signalled, double time_limit_minutes)
      : signalled_(std::move(signalled)), time_limit_minutes_(time_limit_minutes) {}

  // On this rank. The job stops only once all ranks have heard of it.
  bool Requested() const { return signalled_() || MinutesPassed(start_, time_limit_minutes_); }
  void Agree() { agreed_ = true; }
  bool agreed() const { return agreed_; }
  // If this is set, the job fails with it once it has saved.
  const std::string& fault() const { return fault_; }

  // Runs an evaluation, unless the job is stopping. A request or a damaged corpus may end it early.
  void Evaluate(FunctionRef<void()> evaluation) {
    try {
      if (!agreed_) evaluation();
    } catch (const EvaluationStopped&) {
      agreed_ = true;
    } catch (const SharedError& error) {
      agreed_ = true;
      fault_ = error.what();
    }
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::function<bool()> signalled_;
  double time_limit_minutes_;
  bool agreed_ = false;
  std::string fault_;
};

}  // namespace deeppipe
