// Counts the validations since the best one, to end a run that has stopped improving.
#pragma once

#include <utility>

#include "proto/checkpoint.pb.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

class Patience {
 public:
  // A `limit` of 0 is off. The count starts afresh if `stored` went by another yardstick.
  Patience(int64_t limit, Yardstick yardstick, const proto::PatienceState& stored)
      : limit_(limit), yardstick_(std::move(yardstick)) {
    if (Yardstick{stored.valid_fingerprint(), stored.best_by()} == yardstick_) state_ = stored;
    state_.set_valid_fingerprint(yardstick_.valid_fingerprint);
    state_.set_best_by(yardstick_.best_by);
  }

  void Observe(const proto::Progress& validated) {
    const std::optional<Yardstick::Cost> cost = yardstick_.CostOf(validated);
    const bool best =
        cost && (!state_.has_cost() || *cost < std::pair(state_.cost(), state_.nll()));
    state_.set_validations_since(best ? 0 : state_.validations_since() + 1);
    if (!best) return;
    state_.set_cost(cost->first);
    state_.set_nll(cost->second);
  }

  bool exhausted() const { return limit_ > 0 && state_.validations_since() >= limit_; }
  const proto::PatienceState& state() const { return state_; }

 private:
  int64_t limit_;
  Yardstick yardstick_;
  proto::PatienceState state_;
};

}  // namespace deeppipe
