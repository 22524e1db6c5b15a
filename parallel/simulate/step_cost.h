// Times a whole step: the pipeline, and then the sum of the tied parameter's gradients, the
// optimizer, and the transfers around those two.
#pragma once

#include <vector>

#include "parallel/simulate/simulator.h"

namespace deeppipe {

struct StepTiming {
  Timeline timeline;      // Of the pipeline's phase.
  double passes_end = 0;  // When the last F, B or W ends.
  double end = 0;
};
StepTiming TimeStep(const Chain& chain, const Machines& machines, const proto::Plan& plan);

// That of the slowest rank.
double OptimizerSeconds(const Chain& chain, const Pipeline& pipeline);

// About how long the transfers of parameters add to a step, without a plan.
double ClosingSeconds(const Machines& machines, const Pipeline& pipeline);

}  // namespace deeppipe
