#include "parallel/simulate/simulator.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "runtime/function_ref.h"

namespace deeppipe {
namespace {

using proto::Action;
using Duration = FunctionRef<double(int rank, const Action&)>;

// A rank's two in-order queues, one of compute and one of transfers.
class Queues {
 public:
  explicit Queues(const proto::RankPlan& plan)
      : plan_(plan), spans_(plan.actions_size()), waits_(plan.actions_size(), {-1, -1}) {
    std::vector<int> last_transfers(plan.slot_bytes_size(), -1);
    int last_compute = -1;
    for (int position = 0; position < plan.actions_size(); ++position) {
      const Action& action = plan.actions(position);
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
    if (position == plan_.actions_size()) return nullptr;
    const bool ready = std::ranges::max(waits_[position]) < heads_[1 - queue];
    return ready ? &plan_.actions(position) : nullptr;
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

  int first_untimed() const { return std::ranges::min(heads_); }
  std::vector<Span>& spans() { return spans_; }

 private:
  void Seek(int queue) {
    int& head = heads_[queue];
    while (head < plan_.actions_size() &&
           IsTransfer(plan_.actions(head)) != (queue == kTransfers)) {
      ++head;
    }
  }

  const proto::RankPlan& plan_;
  std::vector<Span> spans_;
  std::vector<std::array<int, 2>> waits_;  // Positions in the other queue, or -1.
  std::array<int, 2> heads_ = {0, 0};
  std::array<double, 2> free_at_ = {0, 0};
};

std::vector<Queues> RunQueues(const proto::Plan& plan, Duration duration) {
  std::vector<Queues> ranks(plan.ranks().begin(), plan.ranks().end());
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
    Queues& peer = ranks[transfer->peer()];
    const Action* match = peer.Ready(Queues::kTransfers);
    if (match == nullptr || match->peer() != rank || match->kind() == transfer->kind()) continue;
    const double start =
        std::max(own.EarliestStart(Queues::kTransfers), peer.EarliestStart(Queues::kTransfers));
    const Span span = {start, start + duration(rank, *transfer)};
    own.Pop(Queues::kTransfers, span);
    peer.Pop(Queues::kTransfers, span);
    awake.insert(awake.end(), {transfer->peer(), rank});
  }
  return ranks;
}

}  // namespace

Timeline Simulate(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const Pipeline pipeline = MakePipeline(chain, machines, LayoutOf(plan), plan.microbatches());
  const auto duration = [&](int rank, const Action& action) {
    if (!IsTransfer(action)) return pipeline.stages[action.stage()].Seconds(action.kind());
    if (action.payload() != Action::TIED_GRADIENT) return pipeline.stages[BoundaryOf(action)].link;
    return machines.Between(rank, action.peer()).Seconds(chain.tied_gradient_bytes);
  };
  Timeline timeline;
  for (Queues& rank : RunQueues(plan, duration)) timeline.push_back(std::move(rank.spans()));
  return timeline;
}

std::optional<ActionPlace> FindStuckAction(const proto::Plan& plan) {
  const std::vector<Queues> ranks = RunQueues(plan, [](int, const Action&) { return 0.0; });
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const int position = ranks[rank].first_untimed();
    if (position < plan.ranks(rank).actions_size()) return ActionPlace{rank, position};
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
