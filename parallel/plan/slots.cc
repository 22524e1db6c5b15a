#include "parallel/plan/slots.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <queue>
#include <tuple>
#include <unordered_set>
#include <utility>

namespace deeppipe {
namespace {

// Shares a slot only between sizes that differ by at most `ratio`.
Packing Pack(std::span<const Lifetime> lifetimes, double ratio) {
  Packing packing;
  std::vector<int> free;
  using Release = std::pair<int, int>;  // The last position, and the slot.
  std::priority_queue<Release, std::vector<Release>, std::greater<>> held;
  std::unordered_set<int64_t> visited;
  for (const Lifetime& lifetime : lifetimes) {
    for (; !held.empty() && held.top().first < lifetime.first; held.pop()) {
      free.push_back(held.top().second);
    }
    const auto visit = [&](int slot) { return int64_t{lifetime.owner} << 32 | slot; };
    const auto drawbacks = [&](int slot) {
      const int64_t bytes = packing.slot_bytes[slot];
      const bool unlike = static_cast<double>(std::max(bytes, lifetime.bytes)) >
                          ratio * static_cast<double>(std::min(bytes, lifetime.bytes) + 1);
      return std::tuple(unlike, !visited.contains(visit(slot)), bytes < lifetime.bytes,
                        std::abs(bytes - lifetime.bytes));
    };
    // The newest few are enough to choose from, and are the likeliest to be in cache.
    constexpr std::ptrdiff_t kChoices = 16;
    const auto choices_end = free.rbegin() + std::min(kChoices, std::ssize(free));
    const auto best = std::ranges::min_element(free.rbegin(), choices_end, {}, drawbacks);
    int slot = static_cast<int>(packing.slot_bytes.size());
    if (best == choices_end || std::get<0>(drawbacks(*best))) {
      packing.slot_bytes.push_back(0);
    } else {
      slot = *best;
      free.erase(std::next(best).base());
    }
    packing.slot_bytes[slot] = std::max(packing.slot_bytes[slot], lifetime.bytes);
    packing.slots.push_back(slot);
    visited.insert(visit(slot));
    held.emplace(lifetime.last, slot);
  }
  return packing;
}

}  // namespace

int64_t Packing::total_bytes() const {
  return std::accumulate(slot_bytes.begin(), slot_bytes.end(), int64_t{0});
}

Packing PackSlots(std::span<const Lifetime> lifetimes) {
  // Free sharing takes the fewest slots, but in the end each is as large as the largest buffer.
  constexpr double kAlike = 1.125;
  Packing shared = Pack(lifetimes, std::numeric_limits<double>::infinity());
  if (lifetimes.empty()) return shared;
  const auto [least, most] = std::ranges::minmax(lifetimes, {}, &Lifetime::bytes);
  if (static_cast<double>(most.bytes) <= kAlike * static_cast<double>(least.bytes)) return shared;
  Packing apart = Pack(lifetimes, kAlike);
  return apart.total_bytes() < shared.total_bytes() ? apart : shared;
}

}  // namespace deeppipe
