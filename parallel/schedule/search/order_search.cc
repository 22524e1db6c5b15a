#include "parallel/schedule/search/order_search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "parallel/schedule/search/justify.h"
#include "parallel/simulate/order_timing.h"

namespace deeppipe {
namespace {

using proto::Action;

// Justification seldom recovers more than this.
constexpr double kHopeless = 1.25;

Order Resplit(const Pipeline& pipeline, const Order& order, int first_split) {
  Order result(order.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    for (const Task& task : order[rank]) {
      const auto add = [&](Action::Kind kind) {
        result[rank].push_back({kind, task.stage, task.microbatch});
      };
      const bool split = pipeline.TurnOf(task) >= first_split;
      if (task.is_forward()) add(Action::F);
      if (task.has_input_gradient()) add(split ? Action::B : Action::BW);
      if (task.has_weight_gradient() && split) add(Action::W);
    }
  }
  return result;
}

bool WithinCaps(const TaskGraph& graph, const Pipeline& pipeline, const Order& order) {
  for (int rank = 0; rank < graph.ranks(); ++rank) {
    Caps held;
    for (const Task& task : order[rank]) {
      held = held + graph.Growth(graph.PassOf(task), pipeline.TurnOf(task));
      if (!held.Within(graph.caps(rank))) return false;
    }
  }
  return true;
}

}  // namespace

OrderSearch::OrderSearch(Pipeline pipeline, std::vector<Caps> caps, int first_split)
    : pipeline_(std::move(pipeline)),
      graph_(pipeline_, std::move(caps), first_split),
      lower_bound_(LowerBound(pipeline_, first_split < pipeline_.microbatches)),
      standard_(StandardPriorityRules(graph_)) {}

int64_t OrderSearch::work_per_trial() const {
  // Each decision looks at all of a rank's stages.
  constexpr int64_t kChunksToDouble = 16;
  return graph_.tasks() * (kChunksToDouble + graph_.stages() / graph_.ranks()) / kChunksToDouble;
}

int64_t OrderSearch::Offer(const Order& order) {
  const Order fitted = Resplit(pipeline_, order, graph_.first_split());
  if (!WithinCaps(graph_, pipeline_, fitted)) return 0;
  Keep(TimetableOf(graph_, pipeline_, fitted));
  return graph_.tasks();
}

int64_t OrderSearch::Improve(int trials) {
  int done = 0;
  for (; done < trials && best_.makespan > lower_bound_ * (1 + 1e-6); ++done, ++trials_) {
    const int roll = random_.Below(8);
    if (trials_ < standard_.size()) {
      Try(standard_[trials_]);
    } else if (roll < 3) {
      Try(RandomPriorityRule(graph_, random_));
    } else if (roll < 7) {
      Try(Mutate(graph_, best_priority_, random_));
    } else {
      Shake();
    }
  }
  return done * work_per_trial();
}

void OrderSearch::Try(const PriorityRule& priority) {
  std::optional<Timetable> timetable =
      Dispatch(graph_, Keys(graph_, priority), priority.dispatch, kHopeless * best_.makespan);
  if (!timetable) return;
  const double makespan = Keep(*std::move(timetable));
  if (makespan > best_priority_makespan_ + graph_.epsilon()) return;
  best_priority_ = priority;
  best_priority_makespan_ = makespan;
}

// Dispatches again, keyed by how late each task of the best order could start, with noise added
// over one stretch of the step.
void OrderSearch::Shake() {
  const double tick = graph_.typical_seconds();
  const double centre = random_.Real(0, best_.makespan);
  const double radius = random_.Real(0, best_.makespan / 2);
  const double noise = random_.Real(0, 2 * tick);
  std::vector<double> keys(graph_.cells());
  for (const std::vector<Timetable::Entry>& entries : PushLate(graph_, best_).ranks) {
    for (const auto& [span, pass, microbatch] : entries) {
      const bool shaken = std::abs(span.start - centre) < radius;
      keys[graph_.Cell(pass, microbatch)] = span.start + (shaken ? random_.Real(0, noise) : 0);
    }
  }
  const DispatchRules rules = {.forward_lead = std::max(0.0, random_.Real(-6, 6) * tick),
                               .lead = random_.Below(2) == 0 ? kForever : random_.Real(0, 4 * tick),
                               .patience = random_.Real(0, 1),
                               .least_gap = random_.Real(0, 1)};
  if (auto timetable = Dispatch(graph_, keys, rules, kHopeless * best_.makespan)) {
    Keep(*std::move(timetable));
  }
}

// Justifies again while the timetable is the best so far and still shrinks. Returns its makespan.
double OrderSearch::Keep(Timetable timetable) {
  constexpr int kMaxRounds = 4;
  for (int round = 0; round < kMaxRounds; ++round) {
    const double before = timetable.makespan;
    timetable = PushEarly(graph_, PushLate(graph_, timetable));
    if (timetable.makespan > std::min(before - graph_.epsilon(), best_.makespan)) break;
  }
  const double makespan = timetable.makespan;
  if (makespan <= best_.makespan) best_ = std::move(timetable);
  return makespan;
}

}  // namespace deeppipe
