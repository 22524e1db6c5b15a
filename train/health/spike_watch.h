// Remembers the last weights from before a jump in the loss, so that their checkpoint is kept.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "proto/checkpoint.pb.h"

namespace deeppipe {

class SpikeWatch {
 public:
  explicit SpikeWatch(proto::SoundLoss state = {}) : state_(std::move(state)) {}

  // `nll` is what the weights of `step` gave on training pairs.
  void Observe(int64_t step, double nll) {
    // This is well above the difference between one batch and another.
    constexpr double kJumpNats = 2;
    constexpr double kAveragedSteps = 20;
    if (!std::isfinite(nll) || (state_.has_nll() && nll > state_.nll() + kJumpNats)) return;
    state_.set_nll(state_.has_nll() ? std::lerp(state_.nll(), nll, 1 / kAveragedSteps) : nll);
    state_.set_step(step);
  }

  const proto::SoundLoss& state() const { return state_; }

 private:
  proto::SoundLoss state_;
};

}  // namespace deeppipe
