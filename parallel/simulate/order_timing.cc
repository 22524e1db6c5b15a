#include "parallel/simulate/order_timing.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace deeppipe {

using proto::Action;

namespace {

double BackSeconds(const StageCost& stage, bool split) {
  return split ? std::min(stage.input_gradient, stage.backward) : stage.backward;
}

}  // namespace

std::optional<Task> Prerequisite(const Pipeline& pipeline, const Task& task) {
  if (task.kind == Action::W) return Task{Action::B, task.stage, task.microbatch};
  if (task.is_forward()) {
    if (task.stage == 0) return std::nullopt;
    return Task{Action::F, task.stage - 1, task.microbatch};
  }
  if (task.stage + 1 == pipeline.stage_count()) return Task{Action::F, task.stage, task.microbatch};
  return Task{Action::B, task.stage + 1, task.microbatch};
}

OrderTiming TimeOrder(const Pipeline& pipeline, const Order& order) {
  constexpr double kNotYet = -1;
  std::vector<double> ends(2 * static_cast<size_t>(pipeline.cells()), kNotYet);
  const auto end_of = [&](const Task& task) -> double& {
    return ends[2 * pipeline.Cell(task.stage, task.microbatch) + (task.is_forward() ? 0 : 1)];
  };
  OrderTiming timing;
  timing.spans.resize(pipeline.ranks);
  std::vector<int> awake(pipeline.ranks);
  std::iota(awake.begin(), awake.end(), 0);
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    std::vector<Span>& spans = timing.spans[rank];
    spans.reserve(order[rank].size());
    while (spans.size() < order[rank].size()) {
      const Task& task = order[rank][spans.size()];
      double start = spans.empty() ? 0 : spans.back().end;
      if (const std::optional<Task> needed = Prerequisite(pipeline, task)) {
        if (end_of(*needed) == kNotYet) break;
        start = std::max(start, end_of(*needed) + LinkSeconds(pipeline, *needed, task));
      }
      spans.push_back({start, start + pipeline.Seconds(task)});
      timing.sequence.push_back(rank);
      timing.makespan = std::max(timing.makespan, spans.back().end);
      if (task.kind == Action::W) continue;
      end_of(task) = spans.back().end;
      const int next = task.stage + (task.is_forward() ? 1 : -1);
      if (next >= 0 && next < pipeline.stage_count()) awake.push_back(pipeline.stages[next].rank);
    }
  }
  return timing;
}

double MeanPathSeconds(const Pipeline& pipeline, bool split) {
  double seconds = 0;
  for (const StageCost& stage : pipeline.stages) {
    const double back = BackSeconds(stage, split);
    seconds += stage.forward + back + stage.link_forward + stage.link_back;
  }
  return seconds;
}

double SlowestPathShare(const Pipeline& pipeline) {
  double growth = 0;
  for (const StageCost& stage : pipeline.stages)
    growth += stage.forward_growth + stage.backward_growth;
  if (growth == 0) return 1;
  return 1 +
         growth * pipeline.PlaceInRun(pipeline.run_length - 1) / MeanPathSeconds(pipeline, true);
}

double PathSeconds(const Pipeline& pipeline, bool split) {
  double seconds = MeanPathSeconds(pipeline, split);
  const int others = pipeline.run_length - 1;
  for (const StageCost& stage : std::span(pipeline.stages).subspan(1)) {
    seconds += (stage.forward_growth + stage.backward_growth) * pipeline.PlaceInRun(others);
  }
  const StageCost& first = pipeline.stages.front();
  return seconds + others * (first.forward + BackSeconds(first, split));
}

// A rank cannot begin before a micro-batch reaches its first stage. After its last backward, a
// gradient has still to return to stage 0, while the rank has at most its W to do.
double LowerBound(const Pipeline& pipeline, bool split) {
  struct Load {
    double before = -1;
    double after = 0;
    double path = 0;  // Of F and B, or F and BW.
    double all = 0;
  };
  std::vector<Load> loads(pipeline.ranks);
  double down = 0;
  double up = 0;
  for (const StageCost& stage : pipeline.stages) {
    Load& load = loads[stage.rank];
    if (load.before < 0) load = {.before = down, .after = up};
    const double back = BackSeconds(stage, split);
    load.path += stage.forward + back;
    load.all += stage.forward + stage.backward;
    // The first of a run is the first to set out, and the last to come back.
    down += stage.forward + stage.forward_growth * pipeline.PlaceInRun(0) + stage.link_forward;
    up += back + stage.backward_growth * pipeline.PlaceInRun(0) + stage.link_back;
  }
  double bound = PathSeconds(pipeline, split);
  for (const Load& load : loads) {
    bound = std::max({bound, load.before + pipeline.microbatches * load.all,
                      load.before + pipeline.microbatches * load.path + load.after});
  }
  return bound;
}

int PeakChunks(const Order& order) {
  int peak = 0;
  for (const std::vector<Task>& tasks : order) {
    int held = 0;
    for (const Task& task : tasks) {
      if (task.is_forward()) peak = std::max(peak, ++held);
      if (task.has_weight_gradient()) --held;
    }
  }
  return peak;
}

}  // namespace deeppipe
