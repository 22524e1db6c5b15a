// AdamW and Muon over a rank's parameters, sharded among replicas.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "parallel/executor.h"
#include "train/optimizer/muon.h"
#include "train/optimizer/replica_shards.h"
#include "train/optimizer/shared_table.h"

namespace deeppipe {

struct Update {
  double lr = 0;
  double gradient_norm = 0;
  int64_t number = 0;  // Adam's t, from 1.
  bool skip = false;   // If so, the step only clears the gradients.
};

class Optimizer {
 public:
  // A collective.
  Optimizer(Engine& engine, const proto::OptimizerConfig& config);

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
  void Allocate(const Engine& engine);
  void AllocateMoments();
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
  std::unique_ptr<MuonMatrices> muon_;
  std::vector<Range> adamw_segments_;  // By group: those of its shard that AdamW updates.
  std::vector<OwnedState> owned_;      // By group.
  std::vector<int> global_segments_;   // By group: the number of its shard's first segment.
  int total_segments_ = 0;
  Buffer moments_;
  // The table's, and then AdamW's once more. Each shard's are counted from its own start.
  Buffer segments_;
  Buffer squares_;
  Buffer host_squares_;
  Buffer scalars_;
  Buffer host_scalars_;
};

}  // namespace deeppipe
