#include "parallel/schedule/search/justify.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace deeppipe {
namespace {

using Entry = Timetable::Entry;

// Reverses time.
Timetable Mirror(Timetable timetable) {
  for (std::vector<Entry>& entries : timetable.ranks) {
    std::ranges::reverse(entries);
    for (Entry& entry : entries) {
      entry.span = {timetable.makespan - entry.span.end, timetable.makespan - entry.span.start};
    }
  }
  return timetable;
}

// Builds a timetable by giving each task the first gap that it can take. In mirrored time every
// dependency points the other way, W takes memory, and F frees it.
class Packer {
 public:
  Packer(const TaskGraph& graph, bool mirrored)
      : graph_(graph), mirrored_(mirrored), ends_(graph.cells(), 0), held_(graph.ranks()) {
    packed_.ranks.resize(graph.ranks());
  }

  Timetable Pack(const Timetable& source) && {
    using Head = std::pair<double, int>;  // A rank's next start.
    std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
    for (int rank = 0; rank < graph_.ranks(); ++rank) {
      packed_.ranks[rank].reserve(source.ranks[rank].size());
      held_[rank].reserve(source.ranks[rank].size() + 1);
      held_[rank].emplace_back();
      heads.emplace(source.ranks[rank].front().span.start, rank);
    }
    while (!heads.empty()) {
      const int rank = heads.top().second;
      heads.pop();
      const std::vector<Entry>& entries = source.ranks[rank];
      const size_t index = packed_.ranks[rank].size();
      Insert(rank, entries[index]);
      if (index + 1 < entries.size()) heads.emplace(entries[index + 1].span.start, rank);
    }
    return std::move(packed_);
  }

 private:
  // A W that does not exist ends at 0.
  double ReadyAt(const Entry& entry) const {
    const int sibling = entry.microbatch + (mirrored_ ? 1 : -1);
    const bool has_sibling = sibling >= 0 && sibling < graph_.microbatches();
    double ready = has_sibling ? ends_[graph_.Cell(entry.pass, sibling)] : 0;
    const auto follow = [&](const TaskGraph::Edge& edge) {
      if (edge.pass < 0) return;
      ready = std::max(
          ready, ends_[graph_.Cell(edge.pass, graph_.Across(edge, entry.microbatch))] + edge.lag);
    };
    const TaskGraph::Pass& pass = graph_.pass(entry.pass);
    if (mirrored_) {
      std::ranges::for_each(pass.after, follow);
    } else {
      follow(pass.before);
    }
    return ready;
  }

  void Insert(int rank, Entry entry) {
    // Gaps further back than this are seldom of use, and looking for them would be quadratic.
    constexpr int kReach = 64;
    std::vector<Entry>& entries = packed_.ranks[rank];
    std::vector<Caps>& held = held_[rank];
    const double ready = ReadyAt(entry);
    const double seconds = graph_.Seconds(entry.pass, entry.microbatch);
    Caps growth = graph_.Growth(entry.pass, entry.microbatch);
    if (mirrored_) growth = {-growth.activations, -growth.gradients};
    const auto start_at = [&](int at) {
      return at == 0 ? ready : std::max(ready, entries[at - 1].span.end);
    };
    const int count = static_cast<int>(entries.size());
    int place = count;
    for (int at = count - 1; at >= std::max(0, count - kReach); --at) {
      const double limit = entries[at].span.start + graph_.epsilon();
      if (ready + seconds > limit || !(held[at] + growth).Within(graph_.caps(rank))) break;
      if (start_at(at) + seconds <= limit) place = at;
    }
    entry.span = {start_at(place), start_at(place) + seconds};
    entries.insert(entries.begin() + place, entry);
    held.emplace_back();
    for (int at = count; at >= place; --at) held[at + 1] = held[at] + growth;
    ends_[graph_.Cell(entry.pass, entry.microbatch)] = entry.span.end;
    packed_.makespan = std::max(packed_.makespan, entry.span.end);
  }

  const TaskGraph& graph_;
  bool mirrored_;
  std::vector<double> ends_;             // By task.
  std::vector<std::vector<Caps>> held_;  // By rank: before each entry, and after the last.
  Timetable packed_;
};

}  // namespace

Timetable PushEarly(const TaskGraph& graph, const Timetable& timetable) {
  return Packer(graph, false).Pack(timetable);
}

Timetable PushLate(const TaskGraph& graph, const Timetable& timetable) {
  return Mirror(Packer(graph, true).Pack(Mirror(timetable)));
}

}  // namespace deeppipe
