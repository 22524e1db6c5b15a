// Cuts a chain into stages so that ranks carry equal loads.
#pragma once

#include <span>
#include <vector>

#include "parallel/plan/chain.h"

namespace deeppipe {

// Each unit's time for one micro-batch, forward and back.
std::vector<double> UnitSeconds(const Chain& chain, bool recompute);

// Makes the costs near the chain's end count for more, so that a partition gives its last stages
// less.
std::vector<double> Tapered(std::vector<double> costs);

// Returns the number of units in each stage, which is at least one. With one stage on each rank,
// the busiest rank has as little work as it can. With more, a rank's light stages make up for a
// heavy one.
std::vector<int> Partition(std::span<const double> costs, std::span<const int> stage_ranks);

}  // namespace deeppipe
