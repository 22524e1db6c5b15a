// Sends each shard's gradients to the replica that updates it, and the new weights back to the
// rest.
#pragma once

#include <span>
#include <vector>

#include "engine/place.h"
#include "engine/weights.h"
#include "parallel/comm/transport.h"
#include "train/optimizer/shard.h"

namespace deeppipe {

// The same rank of every replica makes the same calls at the same points of the same plan. So these
// transfers keep one global order, and cannot deadlock. With one replica nothing moves.
class ReplicaExchange {
 public:
  // It uses transfer ids from `first_id` on.
  ReplicaExchange(Weights& weights, RankPlace place, int first_id, Backend& backend,
                  Transport& transport);

  // Starts to move the gradients of one of the weights' groups, which must be final.
  void StartGradients(int group);
  // Adds all replicas' gradients of this one's shards, in replica order, and clears the others.
  void SumGradients();
  // Sends this replica's shards of the weights, and receives the others.
  void ShareWeights();

 private:
  struct Group {
    std::vector<Shard> shards;  // By replica.
    std::vector<float*> inbox;  // By sender. This replica's own entry is its gradients themselves.
    int first_id = 0;
  };

  void Start(int id, int from, int to, std::span<float> values, const char* description);
  void AwaitStarted();

  Parameters& parameters_;
  RankPlace place_;
  Backend& backend_;
  Transport& transport_;
  std::vector<Group> groups_;
  Buffer inboxes_;
  std::vector<int> started_;
};

}  // namespace deeppipe
