#include "parallel/simulate/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "parallel/plan/shards.h"
#include "runtime/function_ref.h"

namespace deeppipe {
namespace {

using proto::Action;
using Duration = FunctionRef<double(int rank, const Action&)>;

// A rank's two in-order queues, one of compute and one of transfers.
class Queues {
 public:
  Queues(const proto::RankPlan& plan, Phase phase, double start)
      : actions_(ActionsOf(plan, phase)),
        spans_(actions_.size()),
        waits_(actions_.size(), {-1, -1}),
        free_at_{start, start} {
    std::vector<int> last_transfers(plan.slot_bytes_size(), -1);
    int last_compute = -1;
    for (int position = 0; position < actions_.size(); ++position) {
      const Action& action = actions_[position];
      const std::array<int, 2> slots = {action.input_slot(), action.output_slot()};
      for (size_t i = 0; i < slots.size(); ++i) {
        if (slots[i] < 0) continue;
        if (IsTransfer(action)) {
          last_transfers[slots[i]] = position;
        } else {
          waits_[position][i] = last_transfers[slots[i]];
        }
      }
      if (IsTransfer(action)) {
        waits_[position][0] = last_compute;
      } else {
        last_compute = position;
      }
    }
    Seek(kCompute);
    Seek(kTransfers);
  }

  static constexpr int kCompute = 0;
  static constexpr int kTransfers = 1;

  // The queue's next action, if all that it waits for on this rank has been timed.
  const Action* Ready(int queue) const {
    const int position = heads_[queue];
    if (position == actions_.size()) return nullptr;
    const bool ready = std::ranges::max(waits_[position]) < heads_[1 - queue];
    return ready ? &actions_[position] : nullptr;
  }

  double EarliestStart(int queue) const {
    double start = free_at_[queue];
    for (const int wait : waits_[heads_[queue]]) {
      if (wait >= 0) start = std::max(start, spans_[wait].end);
    }
    return start;
  }

  void Pop(int queue, Span span) {
    spans_[heads_[queue]++] = span;
    free_at_[queue] = span.end;
    Seek(queue);
  }

  // The group that the next transfer begins.
  std::span<const Action* const> NextGroup() const {
    int last = heads_[kTransfers];
    while (actions_[last].with_next()) ++last;
    return {actions_.data() + heads_[kTransfers], actions_.data() + last + 1};
  }

  // Within that group: the first transfer of this kind with the peer that is yet to be timed.
  const Action* Unmatched(Action::Kind kind, int peer) const {
    if (Ready(kTransfers) == nullptr) return nullptr;
    for (const Action* action : NextGroup()) {
      if (action->kind() == kind && !IsBetweenReplicas(*action) && action->peer() == peer &&
          !matched_[kind == Action::SEND ? 0 : 1]) {
        return action;
      }
    }
    return nullptr;
  }

  // A group of messages has at most one of each kind, and ends with its last.
  void Match(Action::Kind kind, Span span) {
    matched_[kind == Action::SEND ? 0 : 1] = span;
    const auto size = std::ssize(NextGroup());
    if (size > 1 && !(matched_[0] && matched_[1])) return;
    for (const std::optional<Span>& one : std::exchange(matched_, {})) {
      if (one) span = {std::min(span.start, one->start), std::max(span.end, one->end)};
    }
    for (int i = 0; i < size; ++i) Pop(kTransfers, span);
  }

  int first_untimed() const { return std::ranges::min(heads_); }
  std::vector<Span>& spans() { return spans_; }

 private:
  void Seek(int queue) {
    int& head = heads_[queue];
    while (head < actions_.size() && IsTransfer(actions_[head]) != (queue == kTransfers)) {
      ++head;
    }
  }

  const Actions& actions_;
  std::vector<Span> spans_;
  std::vector<std::array<int, 2>> waits_;  // Positions in the other queue, or -1.
  std::array<int, 2> heads_ = {0, 0};
  std::array<double, 2> free_at_;
  std::array<std::optional<Span>, 2> matched_;  // The next group's send, and its receive.
};

// Every replica is in this same group, so it ends only if it has the other end of each transfer.
bool AnswersItself(std::span<const Action* const> group, ReplicaRings rings) {
  const int replicas = rings.Size(group.front()->across_groups());
  std::vector<int> unanswered(replicas);
  for (const Action* action : group) {
    const int offset = action->replica_offset();
    action->kind() == Action::SEND ? ++unanswered[offset] : --unanswered[replicas - offset];
  }
  return std::ranges::count(unanswered, 0) == replicas;
}

// A rank's sends share its link, and its receives come in beside them.
void RunGroup(int rank, Queues& own, Duration duration) {
  const std::span<const Action* const> group = own.NextGroup();
  const double start = own.EarliestStart(Queues::kTransfers);
  double end = start;
  for (const Action* action : group) {
    if (action->kind() == Action::SEND) end += duration(rank, *action);
  }
  for (size_t i = 0; i < group.size(); ++i) own.Pop(Queues::kTransfers, {start, end});
}

std::vector<Queues> RunQueues(const proto::Plan& plan, Phase phase, std::span<const double> starts,
                              Duration duration) {
  std::vector<Queues> ranks;
  ranks.reserve(plan.ranks_size());
  for (const proto::RankPlan& rank : plan.ranks()) {
    ranks.emplace_back(rank, phase, starts.empty() ? 0 : starts[ranks.size()]);
  }
  std::vector<int> awake(ranks.size());
  std::iota(awake.begin(), awake.end(), 0);
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    Queues& own = ranks[rank];
    while (const Action* compute = own.Ready(Queues::kCompute)) {
      const double start = own.EarliestStart(Queues::kCompute);
      own.Pop(Queues::kCompute, {start, start + duration(rank, *compute)});
    }
    const Action* transfer = own.Ready(Queues::kTransfers);
    if (transfer == nullptr) continue;
    if (IsBetweenReplicas(*transfer)) {
      if (!AnswersItself(own.NextGroup(), ReplicaRings(plan.replicas()))) continue;
      RunGroup(rank, own, duration);
      awake.push_back(rank);
      continue;
    }
    for (const Action* member : own.NextGroup()) {
      Queues& peer = ranks[member->peer()];
      const Action::Kind answer = member->kind() == Action::SEND ? Action::RECV : Action::SEND;
      if (own.Unmatched(member->kind(), member->peer()) != member ||
          peer.Unmatched(answer, rank) == nullptr) {
        continue;
      }
      const double start =
          std::max(own.EarliestStart(Queues::kTransfers), peer.EarliestStart(Queues::kTransfers));
      const Span span = {start, start + duration(rank, *member)};
      own.Match(member->kind(), span);
      peer.Match(answer, span);
      awake.insert(awake.end(), {member->peer(), rank});
    }
  }
  return ranks;
}

// Between replicas, the owner of the largest shard sets the pace.
double ParameterSeconds(const Pipeline& pipeline, const Machines& machines, int rank,
                        const Action& action) {
  const StageCost& stage = pipeline.stages[action.stage()];
  const bool weights =
      action.payload() == Action::TIED_WEIGHTS || action.payload() == Action::REPLICA_WEIGHTS;
  const int64_t floats = IsBetweenReplicas(action)
                             ? RingBytes(stage, pipeline.replicas, action.across_groups())
                             : stage.tied_bytes;
  const int64_t bytes =
      weights ? std::llround(pipeline.weight_share * static_cast<double>(floats)) : floats;
  if (!IsBetweenReplicas(action)) {
    return machines.Between(rank, action.peer()).Seconds(bytes, action.closing());
  }
  if (bytes == 0) return 0;
  // A further round waits once for all of its sends, and once more for its sum.
  const ReplicaRings rings(pipeline.replicas);
  const int64_t further = weights ? 0 : (bytes - 1) / rings.PieceBytes();
  const Link& link = machines.InRing(action.across_groups());
  return link.Seconds(bytes, action.closing()) + 2 * static_cast<double>(further) *
                                                     link.latency_seconds /
                                                     (rings.Size(action.across_groups()) - 1);
}

}  // namespace

Timeline Simulate(const Pipeline& pipeline, const Machines& machines, const proto::Plan& plan,
                  Phase phase, std::span<const double> starts) {
  const auto duration = [&](int rank, const Action& action) {
    if (!IsTransfer(action)) return pipeline.Seconds(TaskOf(action));
    if (MovesParameters(action)) return ParameterSeconds(pipeline, machines, rank, action);
    return pipeline.stages[BoundaryOf(action)].Link(action.payload() == Action::ACTIVATION);
  };
  Timeline timeline;
  for (Queues& rank : RunQueues(plan, phase, starts, duration)) {
    timeline.push_back(std::move(rank.spans()));
  }
  return timeline;
}

std::optional<ActionPlace> FindStuckAction(const proto::Plan& plan, Phase phase) {
  const std::vector<Queues> ranks =
      RunQueues(plan, phase, {}, [](int, const Action&) { return 0.0; });
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const int position = ranks[rank].first_untimed();
    if (position < ActionsOf(plan.ranks(rank), phase).size()) return ActionPlace{rank, position};
  }
  return std::nullopt;
}

double EndOf(const Timeline& timeline) {
  double end = 0;
  for (const std::vector<Span>& spans : timeline) {
    for (const Span& span : spans) end = std::max(end, span.end);
  }
  return end;
}

}  // namespace deeppipe
