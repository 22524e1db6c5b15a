// Calls a function from another thread when the thread that owns the watchdog has not checked in
// for too long.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace deeppipe {

class Watchdog {
 public:
  // `bark` runs once for every `seconds` without a call of Pause, and must not throw.
  Watchdog(double seconds, std::function<void()> bark);

  // `bark` does not run while the lock is held, and its time starts anew.
  [[nodiscard]] std::unique_lock<std::mutex> Pause();

 private:
  using Clock = std::chrono::steady_clock;

  void Watch(const std::stop_token& stop);

  std::chrono::duration<double> patience_;
  std::function<void()> bark_;
  std::mutex mutex_;
  std::condition_variable_any stopped_;
  Clock::time_point last_seen_ = Clock::now();
  std::jthread thread_;  // Last, so that it ends before the others go.
};

}  // namespace deeppipe
