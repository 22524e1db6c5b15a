// Decides at which steps a run saves, and which of those checkpoints are periodic.
#pragma once

#include <chrono>
#include <cstdint>

#include "proto/config.pb.h"
#include "train/stopping.h"

namespace deeppipe {

class SaveSchedule {
 public:
  // `saved_step` is that of the checkpoint from which the job resumes, or -1.
  SaveSchedule(const proto::TrainConfig& train, int64_t saved_step)
      : train_(train), saved_step_(saved_step) {}

  // On this rank. The ranks pool it at the end of a step, and the others take that as `by_clock`.
  bool ClockIsDue() const { return MinutesPassed(saved_at_, train_.checkpoint_minutes()); }

  bool Wants(int64_t step, bool by_clock) const {
    return by_clock || IsDue(step, train_.checkpoint_every());
  }
  // Where only the clock sets a period, its checkpoints are the periodic ones.
  bool IsPeriodic(int64_t step, bool by_clock) const {
    return train_.checkpoint_every() == 0 ? by_clock : IsDue(step, train_.checkpoint_every());
  }
  bool Allows(int64_t step) const { return train_.save() && step != saved_step_; }

  void NoteSave(int64_t step) {
    saved_step_ = step;
    saved_at_ = std::chrono::steady_clock::now();
  }

 private:
  const proto::TrainConfig& train_;
  int64_t saved_step_;
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
};

}  // namespace deeppipe
