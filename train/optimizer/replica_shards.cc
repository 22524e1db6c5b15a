#include "train/optimizer/replica_shards.h"

#include <algorithm>
#include <utility>

#include "runtime/arena.h"

namespace deeppipe {

ReplicaShards::ReplicaShards(Weights& weights, Replica own, Backend& backend)
    : parameters_(weights.parameters()), replica_(own), backend_(backend) {
  for (const ParameterGroup& parameters : weights.groups()) {
    Group& group = groups_.emplace_back();
    group.stage = parameters.stage;
    for (int index = 0; index < own.count; ++index) {
      group.shards.push_back(ShardOf(weights.table(), parameters.segments, {index, own.count}));
    }
    group.inbox.resize(own.count);
  }
  const auto bind_inboxes = [&](Arena arena) {
    for (Group& group : groups_) {
      const Shard& shard = group.shards[own.index];
      for (int sender = 0; sender < own.count; ++sender) {
        group.inbox[sender] = sender == own.index ? parameters_.gradients() + shard.first
                                                  : arena.Take<float>(shard.size);
      }
    }
    return arena.used();
  };
  if (const int64_t bytes = bind_inboxes(Arena()); bytes > 0) {
    inboxes_ = backend.Allocate(bytes, "the other replicas' gradients");
    bind_inboxes(Arena(inboxes_.span()));
  }
}

std::span<std::byte> ReplicaShards::MemoryOf(const proto::Action& transfer) {
  const Group& group = *std::ranges::find(groups_, transfer.stage(), &Group::stage);
  const int peer = (replica_.index + transfer.replica_offset()) % replica_.count;
  const bool sends = transfer.kind() == proto::Action::SEND;
  const bool gradients = transfer.payload() == proto::Action::REPLICA_GRADIENT;
  const Shard& shard = group.shards[sends == gradients ? peer : replica_.index];
  float* values = (gradients ? parameters_.gradients() : parameters_.weights()) + shard.first;
  if (gradients && !sends) values = group.inbox[peer];
  return std::as_writable_bytes(std::span(values, shard.size));
}

void ReplicaShards::SumGradients() {
  const auto [me, replicas] = replica_;
  for (const Group& group : groups_) {
    // The sum so far starts in replica 0's inbox, and moves into this replica's gradients at its
    // turn.
    const int64_t size = group.shards[me].size;
    float* sum = group.inbox[0];
    for (int sender = 1; sender < replicas && size > 0; ++sender) {
      const float* addend =
          sender == me ? std::exchange(sum, group.inbox[me]) : group.inbox[sender];
      backend_.Add(sum, addend, size);
    }
    for (int owner = 0; owner < replicas; ++owner) {
      const Shard& shard = group.shards[owner];
      if (owner == me || shard.size == 0) continue;
      backend_.Fill(parameters_.gradients() + shard.first, 0, shard.size * kFloatBytes);
    }
  }
}

void ReplicaShards::RefreshOperands() {
  const auto [me, replicas] = replica_;
  for (const Group& group : groups_) {
    for (int owner = 0; owner < replicas; ++owner) {
      if (owner != me) parameters_.Refresh(group.shards[owner].first, group.shards[owner].size);
    }
  }
}

}  // namespace deeppipe
