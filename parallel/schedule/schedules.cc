#include "parallel/schedule/schedules.h"

#include <algorithm>
#include <array>

#include "runtime/function_ref.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

using proto::Action;
using proto::PipelineConfig;

// A looped rank takes a group of micro-batches through one chunk, then through the next.
struct LoopedPasses {
  std::vector<Task> forwards;
  std::vector<Task> backwards;  // As B.
  int lead = 0;                 // The most forwards that come before a group's last chunk.
};

LoopedPasses Loop(const Pipeline& pipeline, int rank, int groups) {
  const int chunks = pipeline.stage_count() / pipeline.ranks;
  LoopedPasses passes;
  int first = 0;
  for (int left = groups; left > 0; --left) {
    const int size = (pipeline.microbatches - first + left - 1) / left;
    passes.lead = std::max(passes.lead, (chunks - 1) * size);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int microbatch = first; microbatch < first + size; ++microbatch) {
        passes.forwards.push_back({Action::F, chunk * pipeline.ranks + rank, microbatch});
        passes.backwards.push_back(
            {Action::B, (chunks - 1 - chunk) * pipeline.ranks + rank, microbatch});
      }
    }
    first += size;
  }
  return passes;
}

// After `warmup` forwards, one F, one B and one W in turn. W trails its B by `lag` turns.
std::vector<Task> Alternate(const LoopedPasses& passes, int warmup, int lag) {
  const int count = static_cast<int>(passes.forwards.size());
  std::vector<Task> tasks;
  for (int turn = -warmup; turn < count + lag; ++turn) {
    if (turn + warmup < count) tasks.push_back(passes.forwards[turn + warmup]);
    if (turn >= 0 && turn < count) tasks.push_back(passes.backwards[turn]);
    if (turn >= lag) {
      tasks.push_back(passes.backwards[turn - lag]);
      tasks.back().kind = Action::W;
    }
  }
  return tasks;
}

std::vector<Task> GPipeTasks(const Pipeline& pipeline, int rank) {
  const LoopedPasses passes = Loop(pipeline, rank, 1);
  return Alternate(passes, static_cast<int>(passes.forwards.size()), 0);
}

// A group smaller than the ring of ranks would leave it idle, so the remainder is shared out.
LoopedPasses LoopInGroups(const Pipeline& pipeline, int rank) {
  return Loop(pipeline, rank, std::max(1, pipeline.microbatches / pipeline.ranks));
}

std::vector<Task> InterleavedTasks(const Pipeline& pipeline, int rank) {
  const LoopedPasses passes = LoopInGroups(pipeline, rank);
  const int later_ranks = pipeline.ranks - 1 - rank;
  return Alternate(passes, passes.lead + (passes.lead > 0 ? 2 : 1) * later_ranks, 0);
}

std::vector<Task> ZeroBubbleTasks(const Pipeline& pipeline, int rank) {
  const LoopedPasses passes = LoopInGroups(pipeline, rank);
  return Alternate(passes, passes.lead + pipeline.ranks - 1 - rank, rank);
}

// The pattern of ZB-V needs 2p - 1 micro-batches. With fewer, the missing ones are left out.
std::vector<Task> VTasks(const Pipeline& pipeline, int rank) {
  constexpr int kDown = 0;
  constexpr int kUp = 1;
  const int count = std::max(pipeline.microbatches, 2 * pipeline.ranks - 1);
  const int remaining_ranks = pipeline.ranks - rank;
  std::vector<Task> tasks;
  std::array<std::array<int, 2>, 3> next = {};
  const auto add = [&](int leg, std::initializer_list<Action::Kind> kinds) {
    for (const Action::Kind kind : kinds) {
      const int microbatch = next[kind][leg]++;
      if (microbatch >= pipeline.microbatches) continue;
      tasks.push_back({kind, leg == kDown ? rank : 2 * pipeline.ranks - 1 - rank, microbatch});
    }
  };
  for (int i = 0; i < 2 * remaining_ranks - 1; ++i) add(kDown, {Action::F});
  for (int i = 0; i < rank; ++i) {
    add(kUp, {Action::F});
    add(kDown, {Action::F});
  }
  for (int i = 0; i < remaining_ranks; ++i) add(kUp, {Action::F, Action::B, Action::W});
  while (next[Action::F][kUp] < count) {
    add(kDown, {Action::F, Action::B, Action::W});
    add(kUp, {Action::F, Action::B, Action::W});
  }
  for (int i = 0; i < rank; ++i) {
    add(kDown, {Action::B});
    add(kUp, {Action::B});
  }
  for (int i = 0; i < remaining_ranks; ++i) add(kDown, {Action::B, Action::W});
  for (int i = 0; i < rank; ++i) {
    add(kUp, {Action::W});
    add(kDown, {Action::W});
  }
  return tasks;
}

void JoinBackwards(std::vector<Task>& tasks) {
  std::erase_if(tasks, [](const Task& task) { return task.kind == Action::W; });
  for (Task& task : tasks) {
    if (task.kind == Action::B) task.kind = Action::BW;
  }
}

// A backward pass must wait for the whole of its run, which is up to `run_length` - 1 micro-batches
// more. So an order is made for that many more, and then every backward pass is moved that far
// back. Leaving tasks out cannot make an order deadlock. For 1F1B, this gives Seq1F1B,
// arXiv:2406.03488.
Order InRuns(const Pipeline& pipeline, FunctionRef<Order(const Pipeline&)> order_of) {
  const int delay = pipeline.run_length - 1;
  Pipeline longer = pipeline;
  longer.microbatches += delay;
  Order order = order_of(longer);
  for (std::vector<Task>& tasks : order) {
    std::erase_if(tasks, [&](const Task& task) {
      return task.is_forward() ? task.microbatch >= pipeline.microbatches : task.microbatch < delay;
    });
    for (Task& task : tasks) {
      if (!task.is_forward()) task.microbatch = pipeline.Mirror(task.microbatch - delay);
    }
  }
  return order;
}

Order OneAtATime(const Pipeline& pipeline) {
  Order order(pipeline.ranks);
  for (int microbatch = 0; microbatch < pipeline.microbatches; ++microbatch) {
    for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
      order[pipeline.stages[stage].rank].push_back({Action::F, stage, microbatch});
    }
    for (int stage = pipeline.stage_count() - 1; stage >= 0; --stage) {
      order[pipeline.stages[stage].rank].push_back({Action::BW, stage, microbatch});
    }
  }
  return order;
}

struct Pattern {
  std::vector<Task> (*tasks)(const Pipeline&, int rank) = nullptr;
  bool splits = false;  // Whether W runs apart from B.
  Placement placement = Placement::kLooped;
};

Pattern PatternOf(Schedule schedule) {
  switch (schedule) {
    case PipelineConfig::GPIPE:
      return {GPipeTasks};
    case PipelineConfig::ONE_F_ONE_B:
    case PipelineConfig::INTERLEAVED:
      return {InterleavedTasks};
    case PipelineConfig::ZERO_BUBBLE:
      return {.tasks = ZeroBubbleTasks, .splits = true};
    case PipelineConfig::ZB_V:
      return {.tasks = VTasks, .splits = true, .placement = Placement::kV};
    case PipelineConfig::AUTO:
      break;
  }
  return {};
}

}  // namespace

std::vector<Schedule> NamedSchedules() {
  std::vector<Schedule> named = AllChoices<Schedule>();
  std::erase(named, kAutoSchedule);
  // GPipe holds every micro-batch at once, so it should win no tie.
  std::stable_partition(named.begin(), named.end(),
                        [](Schedule one) { return one != PipelineConfig::GPIPE; });
  return named;
}

Placement PlacementOf(Schedule schedule) { return PatternOf(schedule).placement; }

bool AllowsChunks(Schedule schedule, int chunks) {
  return PlacementOf(schedule) != Placement::kV || chunks == 2;
}

int DefaultChunks(Schedule schedule, int ranks, int units) {
  if (PlacementOf(schedule) == Placement::kV) return 2;
  if (schedule != PipelineConfig::INTERLEAVED || units < 2 * ranks) return 1;
  // Stages of a few units cannot be balanced.
  constexpr int kUnitsPerStage = 8;
  return std::clamp(units / (kUnitsPerStage * ranks), 2, 4);
}

Order NamedOrder(Schedule schedule, const Pipeline& pipeline) {
  const Pattern pattern = PatternOf(schedule);
  return InRuns(pipeline, [&](const Pipeline& longer) {
    Order order(pipeline.ranks);
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      order[rank] = pattern.tasks(longer, rank);
      if (pipeline.recompute || !pattern.splits) JoinBackwards(order[rank]);
    }
    return order;
  });
}

Order SerialOrder(const Pipeline& pipeline) {
  return InRuns(pipeline, [](const Pipeline& longer) { return OneAtATime(longer); });
}

Order ForwardOrder(const Pipeline& pipeline) {
  // In each tick every rank advances its deepest waiting micro-batch, so few wait at a boundary.
  Order order(pipeline.ranks);
  std::vector<int> done(pipeline.stage_count());
  std::vector<int> busy_in_tick(pipeline.ranks, -1);
  for (int tick = 0; done.back() < pipeline.microbatches; ++tick) {
    for (int stage = pipeline.stage_count() - 1; stage >= 0; --stage) {
      const int rank = pipeline.stages[stage].rank;
      const int arrived = stage == 0 ? pipeline.microbatches : done[stage - 1];
      if (busy_in_tick[rank] == tick || done[stage] == arrived) continue;
      busy_in_tick[rank] = tick;
      order[rank].push_back({Action::F, stage, done[stage]++});
    }
  }
  return order;
}

}  // namespace deeppipe
