// Simulates a plan, and says how much of its step goes to work and how much to each cause of
// waiting.
#pragma once

#include <string>

#include "parallel/plan/chain.h"
#include "proto/plan.pb.h"

namespace deeppipe {

struct Breakdown {
  double pipeline_seconds = 0;  // Until the last F, B or W ends.
  double tied_seconds = 0;      // What the tied parameter's transfers and sum add to that.
  double optimizer_seconds = 0;
  double replica_seconds = 0;  // What the exchange between replicas adds after the pipeline.
  // As PathSeconds has it. No order makes the pipeline shorter.
  double floor_seconds = 0;

  // Idle shares of `pipeline_seconds`, as means over ranks.
  double imbalance = 0;       // Other ranks have less work than the busiest.
  double fill_and_drain = 0;  // The busiest would idle for this long even over free links.
  double links = 0;           // The rest.

  int busiest_rank = 0;
  double busiest_seconds = 0;

  double step_seconds() const {
    return pipeline_seconds + tied_seconds + optimizer_seconds + replica_seconds;
  }
  double bubble() const { return imbalance + fill_and_drain + links; }
};

Breakdown BreakDown(const Chain& chain, const Machines& machines, const proto::Plan& plan);

}  // namespace deeppipe
