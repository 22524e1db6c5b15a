// Runs one rank's list of actions from a plan. Every schedule is run by this one executor.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "parallel/comm/transport.h"
#include "parallel/gradient_exchange.h"
#include "parallel/plan/pipeline.h"
#include "parallel/plan/shards.h"
#include "proto/plan.pb.h"
#include "runtime/backend.h"

namespace deeppipe {

// One F, B, W or BW, with its slots. A slot that the action has no use for is empty.
struct Work {
  proto::Action::Kind kind = proto::Action::F;
  int stage = 0;
  int microbatch = 0;
  std::span<std::byte> activations;  // From F until W ends.
  std::span<std::byte> gradients;    // From B until W ends.
  std::span<std::byte> input;        // From the stage before (F) or after (B, BW).
  std::span<std::byte> output;       // For the stage after (F) or before (B, BW).
  // If runs have several micro-batches, the address of each one's activation slot on this stage.
  // The list is in the back end's memory.
  std::span<const intptr_t> run_slots;
};

// The stages that one rank holds.
class StageRunner {
 public:
  virtual ~StageRunner() = default;
  virtual void Run(const Work& work) = 0;
};

struct ExecutorOptions {
  int rank = 0;                    // In the pipeline.
  bool poison_slots = false;       // Fill each slot with NaN when it is freed.
  std::vector<int> world_ranks;    // Of the pipeline's ranks. Empty if they are the same.
  std::vector<int> replica_ranks;  // The world's rank at this place in each replica.
  int replica = 0;
  // The memory that a transfer of parameters sends or fills. A replica's gradients are added into
  // it. It is asked for once, and it may be empty if it is so at both ends.
  using ParameterMemory = std::function<std::span<std::byte>(const proto::Action&)>;
  ParameterMemory parameter_memory;
};

struct PipelineTimes {
  double busy_seconds = 0;   // In F, B and W.
  double phase_seconds = 0;  // From the start of Run to the end of the last F, B or W.
};

class Executor {
 public:
  // Allocates the rank's slots.
  Executor(const proto::Plan& plan, const ExecutorOptions& options, Backend& backend,
           Transport& transport);

  // Sends a few bytes over every link of the plan, so that no step pays for a handshake.
  void WarmLinks();
  // Lets the back end record the stages' graphs and load their kernels before step 1. Nothing is
  // computed or sent.
  void Rehearse(StageRunner& stages);

  // Queues the plan with only the micro-batches that are `present`, which must begin their runs.
  // Work queued afterwards sees the gradients that have arrived. The caller ends the step with
  // Transport::Finish.
  void Run(StageRunner& stages, const std::vector<bool>& present);
  // Queues the transfers of a later phase. Work queued afterwards sees what they bring.
  void Run(Phase phase);

  // Of the last Run, once the transport has finished.
  PipelineTimes Times() const;
  // Likewise, when each of the rank's actions ran, from the start of Run. Transfers and skipped
  // micro-batches have empty spans.
  std::vector<Span> Spans() const;

 private:
  // What is worked out once for each action. Those of all phases are numbered in turn, and a
  // transfer's id is its number.
  struct Prepared {
    std::string description;
    int first_mark = 0;  // The next mark is its end.
    std::span<std::byte> parameter_memory;
    // Set for the last action of a group of replicas' gradients. Its ids follow all the actions'.
    std::optional<GradientExchange> exchange;
    int first_exchange_id = 0;
  };

  void PrepareExchanges(int64_t piece_bytes);
  void ListRunSlots(int microbatches);
  Transfer TransferOf(int id, const proto::Action& action) const;
  bool Skipped(const proto::Action& action) const;
  int WorldRank(int rank) const;
  int RankInRing(int offset, bool across) const;
  std::span<std::byte> Slot(int slot) const;
  void Compute(int index, StageRunner& stages);
  void StartTransfer(int id, const proto::Action& action);
  void AwaitParameters();
  bool AwaitSlot(int slot);
  void Poison(int slot);

  ExecutorOptions options_;
  Backend& backend_;
  Transport& transport_;
  proto::RankPlan actions_;
  std::vector<proto::Stage> stages_;
  int run_length_;
  ReplicaRings rings_;
  std::vector<Prepared> prepared_;
  std::vector<Transfer> group_;  // Until its last member comes.
  std::vector<int> unawaited_;   // Transfers of parameters.
  std::vector<Buffer> slots_;
  std::vector<int> last_transfers_;  // By slot: the transfer yet to be awaited, or -1.
  Buffer inbox_;
  Buffer run_slots_;           // By stage, and then by micro-batch.
  std::vector<bool> present_;  // In the last Run.
};

}  // namespace deeppipe
