// Checks that a plan fits in memory. If it does not, the error says which settings would fit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/plan/chain.h"
#include "parallel/plan/pipeline.h"
#include "parallel/planner.h"
#include "parallel/schedule/constraints.h"
#include "proto/plan.pb.h"
#include "runtime/error.h"

namespace deeppipe {

class OutOfMemory : public UserError {
 public:
  using UserError::UserError;
};

// What each rank holds whatever the order: its state and its overhead.
std::vector<RankMemory> FixedMemory(const Chain& chain, const Layout& layout, int replicas);

bool Fits(const Chain& chain, const Machines& machines, const proto::Plan& plan);

// The values of `memory_share` that are worth trying, in order of preference.
inline constexpr double kMemoryShares[] = {0, 0.25, 0.5, 1};

// The stages that the constraints ask for, cut to balance time (`memory_share` 0), memory (1) or a
// blend of the two.
Layout BalancedLayout(const Chain& chain, const Constraints& constraints, int ranks,
                      Placement placement, double memory_share = 0);

// The plan within the constraints that needs the least memory: it takes one micro-batch at a time.
proto::Plan FrugalPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                       int microbatches);

// Throws OutOfMemory if the plan does not fit, with the need, the limit and the least that would
// fit.
void CheckFits(const Chain& chain, const Machines& machines, const proto::Plan& plan);

}  // namespace deeppipe
