#include "parallel/schedule/search/dispatch.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace deeppipe {
namespace {

using proto::Action;

class Dispatcher {
 public:
  Dispatcher(const TaskGraph& graph, std::span<const double> keys, const DispatchRules& rules)
      : graph_(graph),
        keys_(keys),
        rules_(rules),
        ranks_(graph.ranks()),
        next_(2 * static_cast<size_t>(graph.stages()), 0),
        arrivals_(graph.cells(), kForever) {
    timetable_.ranks.resize(graph.ranks());
    std::fill_n(arrivals_.begin(), graph.microbatches(), 0);
    for (int index = 0; index < 3 * graph.stages(); ++index) {
      const TaskGraph::Pass& pass = graph.pass(index);
      Rank& rank = ranks_[pass.rank];
      if (pass.kind == Action::F) rank.forwards.push_back(index);
      if (pass.kind == Action::B) rank.backwards.push_back(index);
      rank.work_left += pass.seconds * (graph.microbatches() - graph.first_split());
      if (pass.kind != Action::W) rank.work_left += pass.unsplit_seconds * graph.first_split();
    }
    for (int rank = 0; rank < graph.ranks(); ++rank) {
      timetable_.ranks[rank].reserve(3 * ranks_[rank].forwards.size() * graph.microbatches());
    }
  }

  std::optional<Timetable> Run(double give_up_at) && {
    Wake(graph_.pass(0).rank, 0);
    while (!alarms_.empty()) {
      const auto [now, rank] = alarms_.top();
      alarms_.pop();
      if (now != ranks_[rank].alarm) continue;
      if (now + ranks_[rank].work_left > give_up_at) return std::nullopt;
      ranks_[rank].alarm = kForever;
      Decide(rank, now);
    }
    if (started_ < graph_.tasks()) return std::nullopt;
    return std::move(timetable_);
  }

 private:
  struct Rank {
    std::vector<int> forwards;  // Passes, in the order of the path.
    std::vector<int> backwards;
    std::queue<std::pair<int, int>> weights;  // The pass and micro-batch of each W that is due.
    Caps held;
    double free_at = 0;
    double alarm = kForever;
    double work_left = 0;
  };
  struct Option {
    int pass = -1;
    double key = kForever;
    double arrival = kForever;
  };

  void Wake(int rank, double time) {
    time = std::max(time, ranks_[rank].free_at);
    if (time >= ranks_[rank].alarm) return;
    ranks_[rank].alarm = time;
    alarms_.emplace(time, rank);
  }

  Option Head(int pass) const {
    const int cell = graph_.Cell(pass, next_[pass]);
    return {pass, keys_[cell], arrivals_[cell]};
  }

  // Younger micro-batches free nothing before the oldest run does, so they must leave it room for
  // all of its forwards. With that, memory alone never deadlocks.
  void ListForwards(int rank) {
    const std::vector<int>& forwards = ranks_[rank].forwards;
    const int run = graph_.run_length();
    const int oldest = next_[forwards.back()] / run * run;
    int reserved = 0;
    for (const int pass : forwards) reserved += std::max(run, next_[pass] - oldest);
    const bool full = reserved >= graph_.caps(rank).activations;
    double lowest = kForever;
    for (const int pass : forwards) {
      if (next_[pass] == graph_.microbatches() || (full && next_[pass] >= oldest + run)) continue;
      options_.push_back(Head(pass));
      lowest = std::min(lowest, options_.back().key);
    }
    std::erase_if(options_,
                  [&](const Option& option) { return option.key > lowest + rules_.forward_lead; });
  }

  bool Fits(int rank, int pass) const {
    return (ranks_[rank].held + graph_.Growth(pass, next_[pass])).Within(graph_.caps(rank));
  }

  void ListOptions(int rank) {
    const Rank& state = ranks_[rank];
    options_.clear();
    if (state.held.activations < graph_.caps(rank).activations || !state.weights.empty()) {
      ListForwards(rank);
    }
    for (const int pass : state.backwards) {
      if (next_[pass] < graph_.microbatches()) options_.push_back(Head(pass));
    }
    double lowest = kForever;
    for (const Option& option : options_) lowest = std::min(lowest, option.key);
    std::erase_if(options_, [&](const Option& option) {
      return option.arrival == kForever || option.key > lowest + rules_.lead;
    });
  }

  void Decide(int rank, double now) {
    ListOptions(rank);
    Option ready;
    for (const Option& option : options_) {
      if (option.arrival <= now + graph_.epsilon() && option.key < ready.key) ready = option;
    }
    Option awaited;
    for (const Option& option : options_) {
      if (option.key < ready.key && option.arrival < awaited.arrival) awaited = option;
    }
    const double gap = awaited.arrival - now;
    const bool go =
        ready.pass >= 0 && gap >= rules_.patience * graph_.Seconds(ready.pass, next_[ready.pass]);
    const int chosen = go ? ready.pass : awaited.pass;
    auto& weights = ranks_[rank].weights;
    if (!weights.empty()) {
      const auto [pass, microbatch] = weights.front();
      const bool fills = !go && gap >= rules_.least_gap * graph_.Seconds(pass, microbatch);
      if (fills || !Fits(rank, chosen)) {
        weights.pop();
        Start(pass, microbatch, now);
        return;
      }
    }
    if (go) {
      Start(chosen, next_[chosen]++, std::max(now, ready.arrival));
    } else {
      Wake(rank, awaited.arrival);
    }
  }

  void Start(int index, int microbatch, double now) {
    const TaskGraph::Pass& pass = graph_.pass(index);
    Rank& rank = ranks_[pass.rank];
    const Span span = {now, now + graph_.Seconds(index, microbatch)};
    timetable_.ranks[pass.rank].push_back({span, index, microbatch});
    timetable_.makespan = std::max(timetable_.makespan, span.end);
    ++started_;
    const Caps growth = graph_.Growth(index, microbatch);
    rank.held = rank.held + growth;
    rank.work_left -= span.seconds();
    rank.free_at = span.end;
    if (growth.gradients > 0) rank.weights.emplace(pass.after[1].pass, microbatch);
    Wake(pass.rank, span.end);
    if (const TaskGraph::Edge& onward = pass.after[0]; onward.pass >= 0) {
      arrivals_[graph_.Cell(onward.pass, graph_.Across(onward, microbatch))] =
          span.end + onward.lag;
      Wake(graph_.pass(onward.pass).rank, span.end + onward.lag);
    }
  }

  const TaskGraph& graph_;
  std::span<const double> keys_;
  DispatchRules rules_;
  std::vector<Rank> ranks_;
  std::vector<int> next_;         // By pass: its next micro-batch.
  std::vector<double> arrivals_;  // By task: known once the task before it has started.
  std::vector<Option> options_;
  using Alarm = std::pair<double, int>;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  Timetable timetable_;
  int started_ = 0;
};

}  // namespace

std::optional<Timetable> Dispatch(const TaskGraph& graph, std::span<const double> keys,
                                  const DispatchRules& rules, double give_up_at) {
  return Dispatcher(graph, keys, rules).Run(give_up_at);
}

}  // namespace deeppipe
