// Works out from a rank's free memory how many micro-batches it may hold at once, which limits the
// search for an order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "parallel/plan/chain.h"
#include "parallel/plan/pipeline.h"
#include "parallel/schedule/search/task_graph.h"

namespace deeppipe {

// What each rank has left for slots. It may be negative.
std::vector<int64_t> SpareBytes(const Chain& chain, const Machines& machines, const Layout& layout);

// False if the activations alone are too large: of one run of micro-batches, or at the order's
// peak.
bool MightFit(const Pipeline& pipeline, std::span<const int64_t> spare);
bool MightFit(const Pipeline& pipeline, const Order& order, std::span<const int64_t> spare);

// Up to `in_flight` times 1F1B's peak, and less where that would not fit. The caps always let one
// run through, so only the finished plan can say that it fits.
std::vector<Caps> ChooseCaps(const Pipeline& pipeline, std::span<const int64_t> spare,
                             double in_flight, bool split);

}  // namespace deeppipe
