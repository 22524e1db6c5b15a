#include "parallel/plan/shards.h"

namespace deeppipe {
namespace {

// The furthest cut within `most` of `from`.
int64_t Reach(std::span<const int64_t> cuts, int64_t from, int64_t most) {
  return std::ranges::upper_bound(cuts, from + most)[-1];
}

}  // namespace

int64_t LargestShard(std::span<const int64_t> cuts, int replicas) {
  int64_t enough = cuts.back() - cuts.front();
  int64_t too_small = (enough - 1) / replicas;
  while (enough - too_small > 1) {
    const int64_t most = (too_small + enough) / 2;
    int64_t place = cuts.front();
    int64_t largest = 0;
    for (int replica = 0; replica < replicas && place < cuts.back(); ++replica) {
      const int64_t next = Reach(cuts, place, most);
      if (next == place) break;
      largest = std::max(largest, next - place);
      place = next;
    }
    if (place == cuts.back()) {
      enough = largest;
    } else {
      too_small = most;
    }
  }
  return enough;
}

std::vector<int64_t> CutIntoShards(std::span<const int64_t> cuts, int replicas) {
  const int64_t most = LargestShard(cuts, replicas);
  std::vector<int64_t> bounds = {cuts.front()};
  while (std::ssize(bounds) <= replicas) bounds.push_back(Reach(cuts, bounds.back(), most));
  return bounds;
}

}  // namespace deeppipe
