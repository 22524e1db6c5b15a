// AdamW over a rank's parameters, sharded among replicas.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/rank_context.h"
#include "parallel/executor.h"
#include "train/optimizer/replica_shards.h"
#include "train/optimizer/shared_table.h"

namespace deeppipe {

// Elements of the flat buffers that this rank updates, with their weights in fp32 and their
// moments.
struct OwnedState {
  Shard shard;
  float* weights = nullptr;  // Each starts at `shard.first`.
  float* first_moments = nullptr;
  float* second_moments = nullptr;
};

struct Update {
  double lr = 0;
  double gradient_norm = 0;  // If it is not finite, the step only clears the gradients.
  int64_t number = 0;        // Adam's t, from 1.
};

class Optimizer {
 public:
  // A collective.
  Optimizer(RankContext rank, Weights& weights, const proto::OptimizerConfig& config,
            const proto::Plan& plan);

  const std::vector<OwnedState>& owned() const { return owned_; }
  // Of the whole model. Their order does not depend on the layout.
  int total_segments() const { return total_segments_; }

  // For the executor: what a transfer of parameters sends or fills.
  std::span<std::byte> MemoryOf(const proto::Action& transfer);

  // Queues the sums of the gradients, and their norms. It follows the pipeline's phase.
  void ReduceGradients(Executor& executor);
  // Once that is done, writes the sums of squares that this rank counts, by global segment.
  void ReadSquares(std::span<double> squares) const;
  // Queues the update, and the transfers that bring every copy of a weight up to date.
  void Apply(const Update& update, Executor& executor);

 private:
  void Allocate(const proto::Plan& plan);
  void NumberSegments(int stages);
  void QueueNorms();
  void QueueUpdate();

  RankContext rank_;
  Backend& backend_;
  Weights& weights_;
  Parameters& parameters_;
  const proto::OptimizerConfig& config_;
  std::unique_ptr<ReplicaShards> replicas_;
  std::unique_ptr<SharedTable> shared_table_;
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
