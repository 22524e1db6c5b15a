#include "parallel/schedule/search/task_graph.h"

#include <algorithm>
#include <utility>

#include "parallel/simulate/order_timing.h"

namespace deeppipe {

using proto::Action;

TaskGraph::TaskGraph(const Pipeline& pipeline, std::vector<Caps> caps, int first_split)
    : passes_(3 * pipeline.stages.size()),
      caps_(std::move(caps)),
      microbatches_(pipeline.microbatches),
      run_length_(pipeline.run_length),
      first_split_(first_split) {
  for (int i = 0; i < microbatches_; ++i) places_.push_back(pipeline.PlaceInRun(i));
  for (const StageCost& stage : pipeline.stages) {
    typical_seconds_ += (stage.forward + stage.backward) / static_cast<double>(passes_.size());
  }
  if (typical_seconds_ <= 0) typical_seconds_ = 1;
  const double least = 1e-5 * typical_seconds_;
  for (int stage = 0; stage < stages(); ++stage) {
    const StageCost& cost = pipeline.stages[stage];
    for (const Action::Kind kind : {Action::F, Action::B, Action::W}) {
      const Task task{kind, stage};
      Pass& pass = passes_[PassOf(task)];
      pass.kind = kind;
      pass.stage = stage;
      pass.rank = cost.rank;
      pass.growth = kind == Action::F ? cost.Growth(kind) : -cost.Growth(kind);
      const double lowest = least - cost.Growth(kind) * places_[0];
      pass.seconds = std::max(lowest, cost.Seconds(kind));
      pass.unsplit_seconds = std::max(lowest, cost.Seconds(kind == Action::B ? Action::BW : kind));
      if (const std::optional<Task> needed = Prerequisite(pipeline, task)) {
        const double lag = LinkSeconds(pipeline, *needed, task);
        const bool mirrors = needed->is_forward() != task.is_forward();
        pass.before = {PassOf(*needed), lag, mirrors};
        passes_[pass.before.pass].after[kind == Action::W ? 1 : 0] = {PassOf(task), lag, mirrors};
      }
    }
  }
}

int TaskGraph::PassOf(const Task& task) const {
  if (task.is_forward()) return task.stage;
  return task.kind == Action::W ? 2 * stages() + task.stage : 2 * stages() - 1 - task.stage;
}

Order OrderOf(const TaskGraph& graph, const Timetable& timetable) {
  Order order(graph.ranks());
  for (int rank = 0; rank < graph.ranks(); ++rank) {
    order[rank].reserve(timetable.ranks[rank].size());
    for (const Timetable::Entry& entry : timetable.ranks[rank]) {
      const TaskGraph::Pass& pass = graph.pass(entry.pass);
      const bool unsplit = pass.kind == Action::B && entry.microbatch < graph.first_split();
      const int microbatch =
          pass.kind == Action::F ? entry.microbatch : graph.Mirror(entry.microbatch);
      order[rank].push_back({unsplit ? Action::BW : pass.kind, pass.stage, microbatch});
    }
  }
  return order;
}

Timetable TimetableOf(const TaskGraph& graph, const Pipeline& pipeline, const Order& order) {
  Timetable timetable;
  timetable.ranks.resize(graph.ranks());
  std::vector<double> ends(graph.cells());
  for (const int rank : TimeOrder(pipeline, order).sequence) {
    std::vector<Timetable::Entry>& entries = timetable.ranks[rank];
    const Task& task = order[rank][entries.size()];
    const int pass = graph.PassOf(task);
    const int turn = pipeline.TurnOf(task);
    double start = entries.empty() ? 0 : entries.back().span.end;
    if (const TaskGraph::Edge& before = graph.pass(pass).before; before.pass >= 0) {
      start =
          std::max(start, ends[graph.Cell(before.pass, graph.Across(before, turn))] + before.lag);
    }
    const double end = start + graph.Seconds(pass, turn);
    ends[graph.Cell(pass, turn)] = end;
    entries.push_back({{start, end}, pass, turn});
    timetable.makespan = std::max(timetable.makespan, end);
  }
  return timetable;
}

}  // namespace deeppipe
