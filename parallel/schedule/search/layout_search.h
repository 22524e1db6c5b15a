// Implements `pipeline.schedule=auto`. It searches over the number of chunks, their placement, the
// partition, recomputation and the order of the passes.
#pragma once

#include "parallel/plan/chain.h"
#include "parallel/schedule/constraints.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// Never slower than a named schedule that fits, with the wished chunks or else the usual few. Among
// faster plans it gives up a little time for much memory. If nothing fits, it returns the plan that
// comes closest. It is bounded by work, so equal inputs give equal plans.
proto::Plan SearchPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                       int microbatches);

}  // namespace deeppipe
