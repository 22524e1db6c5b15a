#include "train/optimizer/replica_shards.h"

#include <algorithm>

namespace deeppipe {

std::span<std::byte> ReplicaShards::MemoryOf(const proto::Action& transfer) const {
  const auto [own, replicas] = weights_.replica();
  const auto group = std::ranges::find(weights_.groups(), transfer.stage(), &ParameterGroup::stage);
  const int peer = (own + transfer.replica_offset()) % replicas;
  const bool sends = transfer.kind() == proto::Action::SEND;
  const bool gradients = transfer.payload() == proto::Action::REPLICA_GRADIENT;
  const Shard& shard = group->shards[sends == gradients ? peer : own];
  Parameters& parameters = weights_.parameters();
  if (!gradients) return parameters.WeightsAt(shard.first, shard.size);
  return std::as_writable_bytes(std::span(parameters.gradients() + shard.first, shard.size));
}

void ReplicaShards::ClearSentGradients() const {
  const auto clear = [&](int64_t first, int64_t end) {
    if (first == end) return;
    backend_.Fill(weights_.parameters().gradients() + first, 0, (end - first) * kFloatBytes);
  };
  for (const ParameterGroup& group : weights_.groups()) {
    const Shard& own = group.shards[weights_.replica().index];
    clear(group.shards.front().first, own.first);
    clear(own.first + own.size, group.shards.back().first + group.shards.back().size);
  }
}

}  // namespace deeppipe
