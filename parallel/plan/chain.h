// Describes a model as the planner sees it, which is a chain of units that each have times and
// sizes. It also describes the machines that are to run the chain.
#pragma once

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

  int64_t state_bytes = 0;       // Weights, gradients and optimizer state, bar the tied parameter.
  int64_t parameter_bytes = 0;   // Of its gradient, as replicas exchange it.
  int64_t overhead_bytes = 0;    // Scratch that only its own rank needs.
  int64_t activation_bytes = 0;  // Kept from F until W ends.
  int64_t gradient_bytes = 0;    // Kept from B until W ends. An unsplit backward keeps none.
  int64_t boundary_bytes = 0;    // The message to the next unit, and its gradient coming back.

  // With recomputation B first spends `recompute_seconds`, then also does W's work, and F keeps
  // `recompute_activation_bytes` instead.
  double recompute_seconds = 0;
  int64_t recompute_activation_bytes = 0;

  // Whether it uses the chain's tied parameter. Each use has a gradient of its own.
  bool tied = false;
};

struct Chain {
  std::vector<Unit> units;
  double boundary_seconds_per_byte = 0;  // What a stage spends taking in or putting out a message.
  double rank_overhead_seconds = 0;      // Once a step, on every rank.
  int64_t slot_overhead_bytes = 0;       // In every activation slot, beside its units' bytes.
  int64_t rank_overhead_bytes = 0;       // Scratch and workspace, on every rank.
  // A rank with any use of the tied parameter holds its state once, and every use's gradient.
  int64_t tied_state_bytes = 0;
  int64_t tied_gradient_bytes = 0;  // Of one use.
  double tied_optimizer_seconds = 0;
};

struct Link {
  double latency_seconds = 0;
  double seconds_per_byte = 0;

  double Seconds(int64_t bytes) const {
    return latency_seconds + seconds_per_byte * static_cast<double>(bytes);
  }
};

// The ranks of one pipeline.
struct Machines {
  int ranks = 1;
  std::vector<int64_t> memory_bytes;  // What each rank may use. Empty for no limit.
  std::vector<int> hosts;             // Each rank's host. Empty if all share one.
  Link within_host;
  Link between_hosts;
  int replicas = 1;  // Of the pipeline.
  Link between_replicas;

  const Link& Between(int a, int b) const {
    return hosts.empty() || hosts[a] == hosts[b] ? within_host : between_hosts;
  }
};

}  // namespace deeppipe
