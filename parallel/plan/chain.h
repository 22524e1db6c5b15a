// Describes a model as the planner sees it, which is a chain of units that each have times and
// sizes. It also describes the machines that are to run the chain.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace deeppipe {

// The smallest piece that a stage can hold. Times and activation sizes are for one micro-batch.
struct Unit {
  double forward_seconds = 0;
  double input_gradient_seconds = 0;
  double weight_gradient_seconds = 0;
  double split_seconds = 0;      // What B costs beyond the above when W runs apart from it.
  double optimizer_seconds = 0;  // Once a step.

  int64_t state_bytes = 0;       // Weights, gradients and optimizer state.
  int64_t parameter_bytes = 0;   // Of its gradient, as replicas exchange it.
  int64_t overhead_bytes = 0;    // Scratch that only its own rank needs.
  int64_t graph_bytes = 0;       // For recording one F, B or W on one set of slots.
  int64_t activation_bytes = 0;  // Kept from F until W ends.
  int64_t entry_bytes = 0;       // Kept as well, if a stage starts with this unit.
  int64_t gradient_bytes = 0;    // Kept from B until W ends. An unsplit backward keeps none.
  int64_t boundary_bytes = 0;    // The message to the next unit, and its gradient coming back.

  // With recomputation B first spends `recompute_seconds`, then also does W's work, and F keeps
  // `recompute_activation_bytes` instead.
  double recompute_seconds = 0;
  int64_t recompute_activation_bytes = 0;

  // The chain's tied parameter is cut into parts, which units own as they do any other parameter.
  int64_t tied_bytes = 0;
  // A unit may also use the whole of it. Each such use has a gradient of its own.
  bool uses_tied = false;

  // What the message lacks of `boundary_bytes` on its way forward.
  int64_t gradient_only_bytes = 0;
  // The front of that message, which a stage that ends here keeps with its activations. Later
  // messages begin with the same bytes, until a unit has none.
  int64_t settled_bytes = 0;

  // The times above are means over a run of micro-batches. Each one's F, and its B, take this much
  // longer than those of the one before it.
  double forward_growth = 0;
  double backward_growth = 0;
  int64_t run_bytes = 0;  // What a run's micro-batches share. A stage has that for one run.
};

// Users count only the layers of a chain. Its lead comes before them, and its tail after them.
struct ChainShape {
  int lead = 0;
  int layers = 0;
  int tail = 1;

  int units() const { return lead + layers + tail; }
};

// Replicas divide each stage's parameters among themselves.
struct Sharding {
  double owner_copies = 0;  // An owner's state, as a multiple of `parameter_bytes`.
  // Where a shard may begin, in the units' `parameter_bytes` laid end to end, and then their end.
  // If this is empty, that is anywhere.
  std::vector<int64_t> cuts;
};

struct Chain {
  std::vector<Unit> units;
  int lead = 0;
  // The tail's units as they are in the last stage, which waits for no other. If this is empty, the
  // tail is the last unit.
  std::vector<Unit> tail_in_last_stage;
  bool training = true;
  double copy_seconds_per_byte = 0;  // A stage also spends this to take in or put out a message.
  double rank_overhead_seconds = 0;  // Once a step, on every rank.
  int64_t slot_overhead_bytes = 0;   // In every activation slot, beside its units' bytes.
  int64_t rank_overhead_bytes = 0;   // Scratch and workspace, on every rank.
  int64_t tail_overhead_bytes = 0;   // Further scratch, on every rank with a unit of the tail.
  // The size of a message in validation, as a multiple of training's. It is 0 without validation.
  double evaluation_scale = 0;
  // Micro-batches come in runs of this many. On every unit, each one's F needs that of the one
  // before it in its run, and its B needs that of the one after it.
  int run_length = 1;
  double weight_share = 1;  // The size of weights that are sent, as a share of their gradient's.
  Sharding sharding;        // `state_bytes` has an even share of what owners hold.

  ChainShape shape() const {
    const int tail = std::max(1, static_cast<int>(tail_in_last_stage.size()));
    return {lead, static_cast<int>(units.size()) - lead - tail, tail};
  }
  const Unit& UnitIn(int index, bool last_stage) const {
    const auto from_end = units.size() - index;
    return last_stage && from_end <= tail_in_last_stage.size()
               ? tail_in_last_stage[tail_in_last_stage.size() - from_end]
               : units[index];
  }
};

struct Link {
  double latency_seconds = 0;
  double seconds_per_byte = 0;
  double closing_speedup = 1;  // Of a transfer that no pass runs beside.

  double Seconds(int64_t bytes, bool closing = false) const {
    return latency_seconds +
           seconds_per_byte * static_cast<double>(bytes) / (closing ? closing_speedup : 1);
  }
};

// The ranks of one pipeline.
struct Machines {
  int ranks = 1;
  std::vector<int64_t> memory_bytes;  // What each rank may use. Empty for no limit.
  std::vector<int> hosts;             // Each rank's host. Empty if all share one.
  Link within_host;
  Link between_hosts;
  int replicas = 1;       // Of the pipeline.
  Link between_replicas;  // Of one group.
  Link between_groups;
  int replicas_together = 1;  // As the plan has it.

  const Link& InRing(bool across) const { return across ? between_groups : between_replicas; }
  const Link& Between(int a, int b) const {
    return hosts.empty() || hosts[a] == hosts[b] ? within_host : between_hosts;
  }
};

}  // namespace deeppipe
