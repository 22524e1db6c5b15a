// The validator's checks of stages and of compute.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "parallel/plan/validator.h"
#include "parallel/simulate/order_timing.h"

namespace deeppipe {
namespace {

using proto::Action;

// The three parts of the work on a stage and micro-batch. BW does the last two.
constexpr std::array<Action::Kind, 3> kParts = {Action::F, Action::B, Action::W};

bool Does(const Task& task, Action::Kind part) {
  return task.kind == part || (task.kind == Action::BW && part != Action::F);
}

Fault FindTaskFault(const Pipeline& pipeline, int rank, const Task& task) {
  if (task.stage < 0 || task.stage >= pipeline.stage_count()) {
    return fmt::format("rank {} lists {}, but the stages are 0 to {}", rank, Describe(task),
                       pipeline.stage_count() - 1);
  }
  if (task.microbatch < 0 || task.microbatch >= pipeline.microbatches) {
    return fmt::format("rank {} lists {}, but the micro-batches are 0 to {}", rank, Describe(task),
                       pipeline.microbatches - 1);
  }
  if (pipeline.stages[task.stage].rank != rank) {
    return fmt::format("rank {} lists {}, but that stage is on rank {}; move the action there",
                       rank, Describe(task), pipeline.stages[task.stage].rank);
  }
  if (pipeline.forward_only && !task.is_forward()) {
    return fmt::format("rank {} lists {} in a forward-only plan", rank, Describe(task));
  }
  if (pipeline.recompute && (task.kind == Action::B || task.kind == Action::W)) {
    return fmt::format("rank {} lists {}, but recomputation does B and W at once; write BW", rank,
                       Describe(task));
  }
  return std::nullopt;
}

Fault FindCountFault(const Pipeline& pipeline, const Order& order) {
  std::vector<std::array<bool, kParts.size()>> seen(pipeline.cells());
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    for (const Task& task : order[rank]) {
      if (Fault fault = FindTaskFault(pipeline, rank, task)) return fault;
      for (const Action::Kind part : kParts) {
        bool& done = seen[pipeline.Cell(task.stage, task.microbatch)][part];
        if (Does(task, part) && std::exchange(done, true)) {
          return fmt::format("rank {} runs {} twice; remove one", rank,
                             Describe({part, task.stage, task.microbatch}));
        }
      }
    }
  }
  for (int cell = 0; cell < pipeline.cells(); ++cell) {
    for (const Action::Kind part : kParts) {
      if (seen[cell][part] || (pipeline.forward_only && part != Action::F)) continue;
      const bool both = part == Action::B && !seen[cell][Action::W];
      const Task task{both ? Action::BW : part, cell / pipeline.microbatches,
                      cell % pipeline.microbatches};
      return fmt::format("{} is missing; add it{} to rank {}", Describe(task),
                         both && !pipeline.recompute ? ", or its B and W," : "",
                         pipeline.stages[task.stage].rank);
    }
  }
  return std::nullopt;
}

Fault FindAscentFault(const Pipeline& pipeline, const Order& order) {
  std::vector<std::array<int, kParts.size()>> next(pipeline.stage_count());
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    for (const Task& task : order[rank]) {
      for (const Action::Kind part : kParts) {
        if (!Does(task, part) || (part == Action::F && pipeline.run_length == 1)) continue;
        const int turn = next[task.stage][part]++;
        if (pipeline.TurnOf(task) == turn) continue;
        return fmt::format("rank {} runs {} before micro-batch {}. {}; swap them", rank,
                           Describe(task), part == Action::F ? turn : pipeline.Mirror(turn),
                           pipeline.run_length == 1 ? "Gradients are summed in ascending order of "
                                                      "micro-batch, so that the layout cannot "
                                                      "change the result"
                                                    : "A stage takes its windows in order, and "
                                                      "their slices in order in F, but from the "
                                                      "last to the first in B and in W");
      }
    }
  }
  return std::nullopt;
}

// Each stuck rank waits for a task of another stuck rank, so following the waits ends in a cycle.
Fault FindCycle(const Pipeline& pipeline, const Order& order) {
  const OrderTiming timing = TimeOrder(pipeline, order);
  int rank = 0;
  while (rank < pipeline.ranks && timing.spans[rank].size() == order[rank].size()) ++rank;
  if (rank == pipeline.ranks) return std::nullopt;
  const auto stuck = [&](int at) { return order[at][timing.spans[at].size()]; };
  const auto needed = [&](int at) { return Prerequisite(pipeline, stuck(at)).value_or(Task{}); };
  for (int i = 0; i < pipeline.ranks; ++i) rank = pipeline.stages[needed(rank).stage].rank;
  std::string text = "the order deadlocks in this cycle; move one of the awaited actions earlier:";
  const int first = rank;
  do {
    const int owner = pipeline.stages[needed(rank).stage].rank;
    text += fmt::format("\n  rank {} is at {}, and waits for {}, which rank {} has yet to run",
                        rank, Describe(stuck(rank)), Describe(needed(rank)), owner);
    rank = owner;
  } while (rank != first);
  return text;
}

}  // namespace

Fault FindLayoutFault(const Layout& layout, int units, int ranks) {
  std::vector<bool> used(ranks);
  for (size_t stage = 0; stage < layout.units.size(); ++stage) {
    const int rank = layout.stage_ranks[stage];
    if (layout.units[stage] < 1) return fmt::format("stage {} has no units; give it some", stage);
    if (rank < 0 || rank >= ranks) {
      return fmt::format("stage {} is on rank {}, but the ranks are 0 to {}", stage, rank,
                         ranks - 1);
    }
    used[rank] = true;
  }
  if (const auto idle = std::find(used.begin(), used.end(), false); idle != used.end()) {
    return fmt::format("rank {} has no stage; give it one", idle - used.begin());
  }
  const int64_t held = std::accumulate(layout.units.begin(), layout.units.end(), int64_t{0});
  if (held == units) return std::nullopt;
  return fmt::format(
      "the stages hold {} units, but the model has {}: {} layers and the vocabulary head", held,
      units, units - 1);
}

Fault FindOrderFault(const Pipeline& pipeline, const Order& order) {
  if (pipeline.microbatches % pipeline.run_length != 0) {
    return fmt::format(
        "{} micro-batches would end inside a window of {} slices; give a multiple of that",
        pipeline.microbatches, pipeline.run_length);
  }
  if (Fault fault = FindCountFault(pipeline, order)) return fault;
  if (Fault fault = FindCycle(pipeline, order)) return fault;
  return FindAscentFault(pipeline, order);
}

}  // namespace deeppipe
