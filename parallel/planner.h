// Makes the plan for a chain of units, within the limits that the user's `pipeline` keys set, and
// validates it.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/chain.h"
#include "proto/config.pb.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// The plan of a training step.
// Throws UserError when the keys contradict each other, the chain cannot fill the stages, or
// nothing fits in memory. Equal inputs give equal plans.
proto::Plan PlanTraining(const Chain& chain, const Machines& machines,
                         const proto::PipelineConfig& pipeline, int microbatches);

// A forward-only plan on the stages of `training`. Its actions have no activation slots.
proto::Plan PlanValidation(const Chain& chain, const Machines& machines,
                           const proto::Plan& training);

// A forward-only plan with stages of its own, for a chain whose backward costs are all zero.
proto::Plan PlanInference(const Chain& chain, const Machines& machines,
                          const proto::PipelineConfig& pipeline, int microbatches);

struct RankMemory {
  int64_t state = 0;        // Weights, gradients and optimizer state.
  int64_t activations = 0;  // Activation and gradient slots, and what a run's micro-batches share.
  int64_t messages = 0;     // Those of validation too.
  int64_t graphs = 0;
  int64_t overhead = 0;

  int64_t total() const { return state + activations + messages + graphs + overhead; }
};
std::vector<RankMemory> PlannedMemory(const Chain& chain, const proto::Plan& plan);

}  // namespace deeppipe
