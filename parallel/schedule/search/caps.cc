#include "parallel/schedule/search/caps.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "parallel/plan/lowering.h"
#include "parallel/schedule/memory.h"
#include "parallel/simulate/order_timing.h"

namespace deeppipe {

std::vector<int64_t> SpareBytes(const Chain& chain, const Machines& machines,
                                const Layout& layout) {
  std::vector<int64_t> spare(machines.ranks, std::numeric_limits<int64_t>::max());
  const std::vector<RankMemory> fixed = FixedMemory(chain, layout, machines.replicas);
  for (size_t rank = 0; rank < machines.memory_bytes.size(); ++rank) {
    spare[rank] = machines.memory_bytes[rank] - fixed[rank].total();
  }
  return spare;
}

bool MightFit(const Pipeline& pipeline, std::span<const int64_t> spare) {
  std::vector<int64_t> held(pipeline.ranks);
  return std::ranges::all_of(pipeline.stages, [&](const StageCost& stage) {
    return (held[stage.rank] += pipeline.run_length * stage.activation_bytes) <= spare[stage.rank];
  });
}

bool MightFit(const Pipeline& pipeline, const Order& order, std::span<const int64_t> spare) {
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    int64_t held = 0;
    for (const Task& task : order[rank]) {
      if (task.is_forward()) held += pipeline.stages[task.stage].activation_bytes;
      if (held > spare[rank]) return false;
      if (task.has_weight_gradient()) held -= pipeline.stages[task.stage].activation_bytes;
    }
  }
  return true;
}

std::vector<Caps> ChooseCaps(const Pipeline& pipeline, std::span<const int64_t> spare,
                             double in_flight, bool split) {
  const int64_t passes = pipeline.recompute ? 4 : 3;  // F, B and W, and F once more.
  // Any slot may come to hold its rank's largest stage.
  std::vector<StageCost> largest(pipeline.ranks, {.activation_bytes = 1, .gradient_bytes = 1});
  std::vector<int64_t> every_stage(pipeline.ranks);  // For one micro-batch, with its graphs.
  int64_t message = 0;
  for (const StageCost& stage : pipeline.stages) {
    StageCost& own = largest[stage.rank];
    own.activation_bytes = std::max(own.activation_bytes, stage.activation_bytes);
    own.gradient_bytes = std::max(own.gradient_bytes, stage.gradient_bytes);
    own.graph_bytes = std::max(own.graph_bytes, stage.graph_bytes);
    every_stage[stage.rank] += stage.activation_bytes + passes * stage.graph_bytes;
    message = std::max(message, stage.boundary_bytes);
  }
  const int64_t chunks = pipeline.stage_count() / pipeline.ranks;
  const int64_t least = chunks * pipeline.run_length;
  // All micro-batches of a run move at the pace of its slowest, so more are needed to fill the
  // path.
  if (pipeline.run_length > 1) in_flight *= SlowestPathShare(pipeline);
  const int64_t wanted =
      std::max(least, least - chunks + std::lround(in_flight * pipeline.stage_count()));
  std::vector<Caps> caps;
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    // A micro-batch can wait in a message slot on its way out or back. About half of those in
    // flight may be doing so.
    // Each slot also has the graphs of its passes, for about two stages if the rank has several.
    const int64_t graphs = passes * std::min<int64_t>(chunks, 2);
    const int64_t slot =
        largest[rank].activation_bytes + message / 2 + graphs * largest[rank].graph_bytes;
    int64_t room = spare[rank] - (kSendSlots + 2) * message;
    // Where the whole step fits at once, no slot need serve two stages.
    const int64_t left = room - pipeline.microbatches * (every_stage[rank] + message / 2);
    const int64_t whole_step = chunks * pipeline.microbatches;
    if (wanted >= whole_step && left >= (split ? largest[rank].gradient_bytes : 0)) {
      const int64_t gradients =
          std::clamp<int64_t>(left / largest[rank].gradient_bytes, 1, 2 * pipeline.ranks);
      caps.push_back({static_cast<int>(whole_step), static_cast<int>(gradients)});
      continue;
    }
    // A W is put off to fill the drain, which is about one task for each rank. A quarter of the
    // room is for that, and whatever the activations do not want. Runs need far more of them, and
    // spare only a sixteenth.
    const int64_t for_gradients =
        std::max(room / (pipeline.run_length > 1 ? 16 : 4), room - wanted * slot);
    const int64_t gradients =
        std::clamp<int64_t>(for_gradients / largest[rank].gradient_bytes, 1, 2 * pipeline.ranks);
    if (split) room -= gradients * largest[rank].gradient_bytes;
    caps.push_back({.activations = static_cast<int>(std::clamp(room / slot, least, wanted)),
                    .gradients = static_cast<int>(gradients)});
  }
  return caps;
}

}  // namespace deeppipe
