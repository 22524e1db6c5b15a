#include "train/optimizer/replica_shards.h"

#include <algorithm>

#include "parallel/plan/shards.h"

namespace deeppipe {

std::span<std::byte> ReplicaShards::MemoryOf(const proto::Action& transfer) const {
  const auto [own, replicas] = weights_.replica();
  const auto group = std::ranges::find(weights_.groups(), transfer.stage(), &ParameterGroup::stage);
  const ReplicaRings rings(replicas);
  const bool across = transfer.across_groups();
  const int peer = rings.ReplicaAt(own, transfer.replica_offset(), across);
  const bool sends = transfer.kind() == proto::Action::SEND;
  const bool gradients = transfer.payload() == proto::Action::REPLICA_GRADIENT;
  const auto shards =
      std::span(group->shards)
          .subspan(rings.FirstShard(sends == gradients ? peer : own, across), rings.Shards(across));
  const int64_t first = shards.front().first;
  const int64_t size = shards.back().first + shards.back().size - first;
  Parameters& parameters = weights_.parameters();
  if (!gradients) return parameters.WeightsAt(first, size);
  return std::as_writable_bytes(std::span(parameters.gradients() + first, size));
}

void ReplicaShards::ClearSentGradients() const {
  const auto clear = [&](int64_t first, int64_t end) {
    if (first == end) return;
    backend_.Fill(weights_.parameters().gradients() + first, 0, (end - first) * kFloatBytes);
  };
  for (const ParameterGroup& group : weights_.groups()) {
    const Shard& own = group.own;
    clear(group.shards.front().first, own.first);
    clear(own.first + own.size, group.shards.back().first + group.shards.back().size);
  }
}

}  // namespace deeppipe
