// AdamW over a rank's parameters, sharded among replicas.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/rank_context.h"
#include "proto/plan.pb.h"
#include "train/optimizer/replica_exchange.h"
#include "train/optimizer/shard.h"

namespace deeppipe {

// Elements of the flat buffers that this rank updates, with their moments.
struct OwnedState {
  Shard shard;
  float* first_moments = nullptr;  // Each starts at `shard.first`.
  float* second_moments = nullptr;
  // False for a copy of the shared embeddings, which the first stage's rank counts and saves.
  bool original = true;
};

struct Update {
  double lr = 0;
  double gradient_norm = 0;  // If it is not finite, the step only clears the gradients.
  int64_t number = 0;        // Adam's t, from 1.
};

class Optimizer {
 public:
  struct Plans {
    const proto::Plan& training;
    const proto::Plan& forward;
  };
  // A collective.
  Optimizer(RankContext rank, Weights& weights, const proto::OptimizerConfig& config,
            const Plans& plans);

  const std::vector<OwnedState>& owned() const { return owned_; }
  // Of the whole model. Their order does not depend on the layout.
  int total_segments() const { return total_segments_; }

  // Starts to share a stage's gradients with the other replicas, once they are final.
  void ShareGradients(int stage);
  // Queues the rest of the gradients' sum, and their norms. It follows Executor::Run.
  void ReduceGradients();
  // Once that is done, writes the sums of squares that this rank counts, by global segment.
  void ReadSquares(std::span<double> squares) const;
  void Apply(const Update& update);

 private:
  void Allocate(const Plans& plans);
  void NumberSegments(int stages);
  void SumSharedGradients();
  void QueueNorms();
  void QueueUpdate();

  RankContext rank_;
  Backend& backend_;
  Weights& weights_;
  Parameters& parameters_;
  const proto::OptimizerConfig& config_;
  std::unique_ptr<ReplicaExchange> exchange_;
  std::vector<OwnedState> owned_;     // By group.
  std::vector<int> global_segments_;  // By group: the number of its shard's first segment.
  int total_segments_ = 0;
  Buffer moments_;
  Buffer segments_;  // The table's, with each shard's counted from its own start.
  Buffer squares_;
  Buffer host_squares_;
  Buffer scalars_;
  Buffer host_scalars_;
};

}  // namespace deeppipe
