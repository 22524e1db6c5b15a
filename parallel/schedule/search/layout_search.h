// Implements `pipeline.schedule=auto`. It searches over the number of chunks, their placement, the
// partition, recomputation and the order of the passes.
#pragma once

#include "parallel/plan/chain.h"
#include "parallel/schedule/constraints.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// The plan is never slower than a named schedule that fits, with the number of chunks that the user
// set or, if none was set, with up to 8. The search accepts a slightly slower step if that saves
// much memory. If nothing fits, it returns the plan that comes closest. It stops after a fixed
// amount of work, so equal inputs give equal plans.
proto::Plan SearchPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                       int microbatches);

// What a search can be expected to find, at a small part of its cost. Both are endless if the
// chain does not seem to fit.
struct StepOutlook {
  double least_seconds = 0;
  double likely_seconds = 0;
};
StepOutlook OutlookOf(const Chain& chain, const Machines& machines,
                      const proto::PipelineConfig& pipeline, int microbatches);

}  // namespace deeppipe
