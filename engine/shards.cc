#include "engine/shards.h"

#include <algorithm>
#include <span>

#include "parallel/plan/shards.h"

namespace deeppipe {

std::vector<int64_t> ShardCuts(const TensorTable& table, Range segments) {
  const std::vector<Segment>& all = table.segments();
  std::vector<int64_t> cuts;
  for (const Segment& segment : std::span(all).subspan(segments.first, segments.count)) {
    if (table.MayStartShard(segment)) cuts.push_back(segment.first);
  }
  cuts.push_back(segments.end() < std::ssize(all) ? all[segments.end()].first : table.size());
  return cuts;
}

std::vector<Shard> ShardsOf(const TensorTable& table, Range segments, int replicas) {
  const std::vector<int64_t> bounds = CutIntoShards(ShardCuts(table, segments), replicas);
  const auto segment_at = [&](int64_t element) {
    return static_cast<int>(
        std::ranges::lower_bound(table.segments(), element, {}, &Segment::first) -
        table.segments().begin());
  };
  std::vector<Shard> shards;
  for (int replica = 0; replica < replicas; ++replica) {
    const int64_t first = bounds[replica];
    const int64_t end = bounds[replica + 1];
    shards.push_back(
        {{segment_at(first), segment_at(end) - segment_at(first)}, first, end - first});
  }
  return shards;
}

}  // namespace deeppipe
