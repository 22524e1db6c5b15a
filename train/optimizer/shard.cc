#include "train/optimizer/shard.h"

#include <algorithm>
#include <span>

namespace deeppipe {

Shard ShardOf(const TensorTable& table, Range segments, Replica replica) {
  if (segments.count == 0) return {segments};
  const auto group = std::span(table.segments()).subspan(segments.first, segments.count);
  const int64_t start = group.front().first;
  const int64_t size = group.back().first + group.back().size - start;
  const auto cut = [&](int index) {
    return std::ranges::lower_bound(group, start + size * index / replica.count, {},
                                    &Segment::first);
  };
  const auto begin = cut(replica.index);
  const auto end = cut(replica.index + 1);
  const Range own = {segments.first + static_cast<int>(begin - group.begin()),
                     static_cast<int>(end - begin)};
  if (begin == end) return {own};
  return {own, begin->first, end[-1].first + end[-1].size - begin->first};
}

}  // namespace deeppipe
