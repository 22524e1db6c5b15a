// Says what replicas send one another. Each updates one shard of every stage. The plan adds all
// their gradients of it into its own, and takes its new weights to the rest, in the run's
// precision.
#pragma once

#include <span>

#include "engine/weights.h"
#include "proto/plan.pb.h"

namespace deeppipe {

class ReplicaShards {
 public:
  ReplicaShards(Weights& weights, Backend& backend) : weights_(weights), backend_(backend) {}

  // What a transfer between replicas sends, fills or adds into.
  std::span<std::byte> MemoryOf(const proto::Action& transfer) const;
  // Those of the other replicas' shards. The optimizer clears this one's.
  void ClearSentGradients() const;

 private:
  Weights& weights_;
  Backend& backend_;
};

}  // namespace deeppipe
