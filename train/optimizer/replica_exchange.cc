#include "train/optimizer/replica_exchange.h"

#include <algorithm>
#include <utility>

#include "runtime/arena.h"

namespace deeppipe {
namespace {

// To and from each peer go the gradients and the weights.
constexpr int kIdsPerPeer = 4;
constexpr int kGradientsId = 0;
constexpr int kWeightsId = 1;

// Calls transfer(from, to) for each way between this replica and every other. In round r, replicas
// whose numbers add up to r meet, so all pairs work at once, and they still keep one global order.
void ForEachWay(Replica replica, FunctionRef<void(int, int)> transfer) {
  for (int round = 0; round < replica.count; ++round) {
    const int peer = (round + replica.count - replica.index) % replica.count;
    if (peer == replica.index) continue;
    const auto [low, high] = std::minmax(replica.index, peer);
    transfer(low, high);
    transfer(high, low);
  }
}

}  // namespace

ReplicaExchange::ReplicaExchange(Weights& weights, RankPlace place, int first_id, Backend& backend,
                                 Transport& transport)
    : parameters_(weights.parameters()),
      place_(std::move(place)),
      backend_(backend),
      transport_(transport) {
  const Replica own = place_.replica;
  for (const ParameterGroup& parameters : weights.groups()) {
    Group& group = groups_.emplace_back();
    for (int replica = 0; replica < own.count; ++replica) {
      group.shards.push_back(ShardOf(weights.table(), parameters.segments, {replica, own.count}));
    }
    group.inbox.resize(own.count);
    group.first_id = first_id;
    first_id += own.count * kIdsPerPeer;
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
  transport.Reserve(first_id);
  started_.reserve(groups_.size() * own.count * kIdsPerPeer);
}

// `id` is that of the group and of what is sent.
void ReplicaExchange::Start(int id, int from, int to, std::span<float> values,
                            const char* description) {
  if (values.empty()) return;
  const bool send = from == place_.replica.index;
  const int peer = send ? to : from;
  started_.push_back(id + kIdsPerPeer * peer + (send ? kIdsPerPeer / 2 : 0));
  transport_.Start({.id = started_.back(),
                    .send = send,
                    .peer = place_.WorldRank(peer, place_.rank),
                    .data = std::as_writable_bytes(values),
                    .description = description});
}

void ReplicaExchange::AwaitStarted() {
  for (const int id : started_) transport_.Await(id);
  started_.clear();
}

void ReplicaExchange::StartGradients(int group_index) {
  const Group& group = groups_[group_index];
  ForEachWay(place_.replica, [&](int sender, int owner) {
    const Shard& shard = group.shards[owner];
    float* values =
        owner == place_.replica.index ? group.inbox[sender] : parameters_.gradients() + shard.first;
    Start(group.first_id + kGradientsId, sender, owner, {values, static_cast<size_t>(shard.size)},
          "a replica's gradients");
  });
}

void ReplicaExchange::SumGradients() {
  AwaitStarted();
  const auto [me, replicas] = place_.replica;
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

void ReplicaExchange::ShareWeights() {
  const auto [me, replicas] = place_.replica;
  for (const Group& group : groups_) {
    ForEachWay(place_.replica, [&](int owner, int receiver) {
      const Shard& shard = group.shards[owner];
      Start(group.first_id + kWeightsId, owner, receiver,
            {parameters_.weights() + shard.first, static_cast<size_t>(shard.size)},
            "a replica's new weights");
    });
  }
  AwaitStarted();
  for (const Group& group : groups_) {
    for (int owner = 0; owner < replicas; ++owner) {
      if (owner != me) parameters_.Refresh(group.shards[owner].first, group.shards[owner].size);
    }
  }
}

}  // namespace deeppipe
