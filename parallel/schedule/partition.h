// Cuts a chain into stages so that ranks carry equal loads.
#pragma once

#include <span>
#include <vector>

#include "parallel/plan/chain.h"

namespace deeppipe {

// Each unit's time for one micro-batch, forward and back.
std::vector<double> UnitSeconds(const Chain& chain, bool recompute);

// The units of each stage, at least one. `ranks` gives each stage's rank. With one stage per rank
// no split has a lighter heaviest rank; with more, a rank's other stages make up for a heavy one.
std::vector<int> Partition(std::span<const double> costs, std::span<const int> ranks);

}  // namespace deeppipe
