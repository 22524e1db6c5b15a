#include "parallel/plan/sequence.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <functional>
#include <queue>
#include <tuple>

#include "parallel/simulate/order_timing.h"

namespace deeppipe {
namespace {

struct Played {
  std::vector<SequenceEntry> sequence;
  double makespan = 0;
};

class Player {
 public:
  // A patient rank waits for the peer of its most urgent message. Any other moves whichever it can.
  Player(const Pipeline& pipeline, const Order& order, const OrderTiming& ideal, bool patient)
      : pipeline_(pipeline),
        order_(order),
        patient_(patient),
        ranks_(pipeline.ranks),
        arrived_(2 * static_cast<size_t>(pipeline.cells())),
        needed_at_(arrived_.size()) {
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      for (size_t position = 0; position < order[rank].size(); ++position) {
        const Task& task = order[rank][position];
        const std::optional<Task> needed = Prerequisite(pipeline, task);
        if (needed && RankOf(needed->stage) != rank) {
          needed_at_[Key(*needed)] = ideal.spans[rank][position].start;
        }
      }
    }
    sequence_.reserve(2 * ideal.sequence.size());
  }

  Played Play() && {
    for (int rank = 0; rank < pipeline_.ranks; ++rank) TryTask(rank);
    while (!ends_.empty()) {
      const End end = ends_.top();
      ends_.pop();
      now_ = end.time;
      end.message.slot < 0 ? EndTask(end.message.from) : EndMessage(end.message);
    }
    for (int rank = 0; rank < pipeline_.ranks; ++rank) {
      CHECK_EQ(ranks_[rank].next, order_[rank].size()) << "an order is stuck";
    }
    return {std::move(sequence_), now_};
  }

 private:
  struct Message {
    Task task;
    int from = 0;
    int to = 0;
    int slot = -1;
  };
  struct Rank {
    size_t next = 0;  // Its task that is running, or is to run.
    bool computing = false;
    bool transferring = false;
    int sends = 0;
    std::array<bool, kSendSlots> slot_in_use = {};
    std::vector<Message> waiting;  // To or from it.
  };
  // Of a message or, if it has no slot, of its sender's task.
  struct End {
    double time;
    int64_t number;
    Message message;

    bool operator>(const End& other) const {
      return std::tie(time, number) > std::tie(other.time, other.number);
    }
  };

  int RankOf(int stage) const { return pipeline_.stages[stage].rank; }
  int Key(const Task& task) const {
    return 2 * pipeline_.Cell(task.stage, task.microbatch) + (task.is_forward() ? 0 : 1);
  }
  // The other rank that takes the task's result, or -1.
  int Receiver(const Task& task) const {
    const int consumer = ConsumerOf(pipeline_, task);
    return consumer < 0 || RankOf(consumer) == RankOf(task.stage) ? -1 : RankOf(consumer);
  }

  void TryTask(int rank) {
    Rank& own = ranks_[rank];
    if (own.computing || own.next == order_[rank].size()) return;
    const Task& task = order_[rank][own.next];
    const std::optional<Task> needed = Prerequisite(pipeline_, task);
    if (needed && RankOf(needed->stage) != rank && !arrived_[Key(*needed)]) return;
    if (Receiver(task) >= 0 && own.slot_in_use[own.sends % kSendSlots]) return;
    own.computing = true;
    ends_.push({now_ + pipeline_.Seconds(task), count_++, {.from = rank}});
  }

  void EndTask(int rank) {
    Rank& own = ranks_[rank];
    const Task& task = order_[rank][own.next++];
    own.computing = false;
    sequence_.push_back({task});
    if (const int to = Receiver(task); to >= 0) {
      const Message message = {task, rank, to, own.sends++ % kSendSlots};
      own.slot_in_use[message.slot] = true;
      own.waiting.push_back(message);
      ranks_[to].waiting.push_back(message);
      TryMessage(rank);
    }
    TryTask(rank);
  }

  bool IsFree(const Message& message) const {
    return !ranks_[message.from].transferring && !ranks_[message.to].transferring;
  }

  // The message that a rank would move next, which is the one that is needed first.
  std::optional<Message> Choice(int rank) const {
    const auto urgency = [&](const Message& one) {
      return std::pair(needed_at_[Key(one.task)], Key(one.task));
    };
    std::optional<Message> first;
    for (const Message& one : ranks_[rank].waiting) {
      if ((patient_ || IsFree(one)) && (!first || urgency(one) < urgency(*first))) first = one;
    }
    return first;
  }

  void TryMessage(int rank) {
    const std::optional<Message> chosen = Choice(rank);
    if (!chosen || !IsFree(*chosen)) return;
    const Message message = *chosen;
    const int peer = message.from + message.to - rank;
    if (patient_ && Choice(peer).value_or(message).task != message.task) return;
    for (const int end : {message.from, message.to}) {
      ranks_[end].transferring = true;
      std::erase_if(ranks_[end].waiting, [&](auto& one) { return one.task == message.task; });
    }
    sequence_.push_back({message.task, true});
    const int boundary = std::min(message.task.stage, ConsumerOf(pipeline_, message.task));
    ends_.push(
        {now_ + pipeline_.stages[boundary].Link(message.task.is_forward()), count_++, message});
  }

  void EndMessage(const Message& message) {
    arrived_[Key(message.task)] = true;
    ranks_[message.from].slot_in_use[message.slot] = false;
    ranks_[message.from].transferring = ranks_[message.to].transferring = false;
    for (const int end : {message.from, message.to}) {
      TryMessage(end);
      TryTask(end);
    }
  }

  const Pipeline& pipeline_;
  const Order& order_;
  bool patient_;
  std::vector<Rank> ranks_;
  // These two go by the task that makes a message.
  std::vector<bool> arrived_;
  std::vector<double> needed_at_;  // Over links that keep no rank busy.
  std::priority_queue<End, std::vector<End>, std::greater<>> ends_;
  double now_ = 0;
  int64_t count_ = 0;
  std::vector<SequenceEntry> sequence_;
};

}  // namespace

int ConsumerOf(const Pipeline& pipeline, const Task& task) {
  if (task.kind == proto::Action::W) return -1;
  const int stage = task.stage + (task.is_forward() ? 1 : -1);
  return stage < pipeline.stage_count() ? stage : -1;
}

std::vector<SequenceEntry> GlobalSequence(const Pipeline& pipeline, const Order& order) {
  constexpr double kUnhindered = 1.02;
  const OrderTiming ideal = TimeOrder(pipeline, order);
  Played eager = Player(pipeline, order, ideal, /*patient=*/false).Play();
  if (eager.makespan <= kUnhindered * ideal.makespan) return std::move(eager.sequence);
  Played patient = Player(pipeline, order, ideal, /*patient=*/true).Play();
  return std::move((patient.makespan < eager.makespan ? patient : eager).sequence);
}

}  // namespace deeppipe
