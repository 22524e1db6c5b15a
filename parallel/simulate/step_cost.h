// Estimates the work that follows the pipeline in a step, which is the optimizer, the sum of the
// shared embeddings' gradients, and the exchange between replicas.
#pragma once

#include <vector>

#include "parallel/simulate/simulator.h"

namespace deeppipe {

// The optimizer starts when every rank's gradients are whole, and the step waits for the slowest.
std::vector<double> RankOptimizerSeconds(const Chain& chain, const Layout& layout);
double OptimizerSeconds(const Chain& chain, const Layout& layout);

// About how long the exchange of tied gradients takes, without a plan.
double TiedSeconds(const Chain& chain, const Machines& machines, const Pipeline& pipeline);

// What replicas add to the step: the part of the gradients' exchange that the drain does not hide,
// and all of the new weights' exchange.
double ReplicaSeconds(const Chain& chain, const Machines& machines, const proto::Plan& plan,
                      const Timeline& timeline);

double StepSeconds(const Chain& chain, const Machines& machines, const proto::Plan& plan);

}  // namespace deeppipe
