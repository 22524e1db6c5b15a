// Holds what replicas send one another, and adds it up. Each replica updates one shard of every
// stage. The plan moves the gradients to it, and its new weights back to the rest.
#pragma once

#include <span>
#include <vector>

#include "engine/weights.h"
#include "proto/plan.pb.h"
#include "train/optimizer/shard.h"

namespace deeppipe {

class ReplicaShards {
 public:
  ReplicaShards(Weights& weights, Replica own, Backend& backend);

  // What a transfer between replicas sends or fills.
  std::span<std::byte> MemoryOf(const proto::Action& transfer);
  // Adds all replicas' gradients of this one's shards, in replica order, and clears the others.
  void SumGradients();
  // Renews the operands of the weights that have arrived.
  void RefreshOperands();

 private:
  struct Group {
    int stage = 0;
    std::vector<Shard> shards;  // By replica.
    std::vector<float*> inbox;  // By sender. This replica's own entry is its gradients themselves.
  };

  Parameters& parameters_;
  Replica replica_;
  Backend& backend_;
  std::vector<Group> groups_;
  Buffer inboxes_;
};

}  // namespace deeppipe
