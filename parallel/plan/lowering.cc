#include "parallel/plan/lowering.h"

#include <algorithm>
#include <string>
#include <utility>

#include "parallel/plan/parameter_transfers.h"
#include "parallel/plan/shards.h"
#include "parallel/plan/slots.h"

namespace deeppipe {
namespace {

using proto::Action;

Action& Append(proto::Plan& plan, int rank, const Task& task) {
  Action& action = *plan.mutable_ranks(rank)->add_actions();
  action.set_kind(task.kind);
  action.set_stage(task.stage);
  action.set_microbatch(task.microbatch);
  return action;
}

void AppendTransfer(proto::Plan& plan, int to, const Task& source, Action::Payload payload) {
  const int from = plan.stages(source.stage).rank();
  Action& send = Append(plan, from, {Action::SEND, source.stage, source.microbatch});
  Action& receive = Append(plan, to, {Action::RECV, source.stage, source.microbatch});
  send.set_peer(to);
  receive.set_peer(from);
  send.set_payload(payload);
  receive.set_payload(payload);
}

// Moves the rank's last action, a receive, above the compute before it, to overlap with that.
void Hoist(proto::RankPlan& rank) {
  const int last = rank.actions_size() - 1;
  if (last > 0 && !IsTransfer(rank.actions(last - 1))) {
    rank.mutable_actions()->SwapElements(last - 1, last);
  }
}

void AddActions(const Pipeline& pipeline, const Order& order, proto::Plan& plan) {
  // A stage's gradients leave for the other replicas as soon as they are whole, if that is brief.
  // Otherwise they wait until the rank has no more messages, and run beside its W passes. But they
  // wait for those too if that is sooner done, since a transfer that closes the step may be faster.
  const std::vector<SequenceEntry> sequence = GlobalSequence(pipeline, order);
  const auto rank_of = [&](int stage) { return pipeline.stages[stage].rank; };
  std::vector<int> messages_left(pipeline.ranks);
  std::vector<int> tasks_left(pipeline.ranks);
  std::vector<double> free_seconds(pipeline.ranks);  // Of the passes that no exchange is beside.
  for (const auto& [task, is_message] : sequence) {
    if (!is_message) {
      ++tasks_left[rank_of(task.stage)];
      free_seconds[rank_of(task.stage)] += pipeline.Seconds(task);
      continue;
    }
    ++messages_left[rank_of(task.stage)];
    ++messages_left[rank_of(ConsumerOf(pipeline, task))];
  }
  std::vector<std::vector<int>> finished(pipeline.ranks);
  const auto exchange = [&](int rank) {
    std::erase_if(finished[rank], [&](int stage) {
      const StageCost& cost = pipeline.stages[stage];
      if (messages_left[rank] > 0 && !cost.HasBriefExchange()) return false;
      const bool ended = tasks_left[rank] == 0;
      if (!ended && cost.exchange - cost.closing_exchange > std::max(0.0, free_seconds[rank]))
        return false;
      free_seconds[rank] -= messages_left[rank] > 0 ? 0 : cost.exchange;
      AddExchange(pipeline.replicas, stage, Action::REPLICA_GRADIENT,
                  *plan.mutable_ranks(rank)->mutable_actions());
      return true;
    });
  };
  for (const auto& [task, is_message] : sequence) {
    const int rank = rank_of(task.stage);
    if (is_message) {
      const int peer = rank_of(ConsumerOf(pipeline, task));
      AppendTransfer(plan, peer, task, task.is_forward() ? Action::ACTIVATION : Action::GRADIENT);
      Hoist(*plan.mutable_ranks(peer));
      --messages_left[rank];
      --messages_left[peer];
    } else {
      Append(plan, rank, task);
      --tasks_left[rank];
      free_seconds[rank] -= pipeline.Seconds(task);
      if (pipeline.EndsStage(task) && pipeline.stages[task.stage].tied_bytes == 0) {
        finished[rank].push_back(task.stage);
      }
    }
    if (is_message || messages_left[rank] == 0) exchange(rank);
  }
}

// A link carries both directions at once, so a send and the receive after it go as a group. The
// receive starts no later for that, and no pass needs the send's slot before it.
void GroupSendsWithReceives(proto::RankPlan& rank) {
  for (int position = 0; position + 1 < rank.actions_size(); ++position) {
    Action& send = *rank.mutable_actions(position);
    const Action& receive = rank.actions(position + 1);
    if (send.kind() == Action::SEND && receive.kind() == Action::RECV && !MovesParameters(send) &&
        !MovesParameters(receive)) {
      send.set_with_next(true);
    }
  }
}

// Buffers of one kind on one rank, and the fields of the actions that name them.
class Pool {
 public:
  using Setter = void (Action::*)(int32_t);

  // `table` has room for every key, and is shared between ranks to save clearing it.
  explicit Pool(std::vector<int>& table) : table_(table) {}

  void Open(int key, const Lifetime& lifetime, Setter setter) {
    table_[key] = static_cast<int>(lifetimes_.size());
    lifetimes_.push_back(lifetime);
    Use(key, lifetime.first, setter);
  }

  void Use(int key, int position, Setter setter) {
    lifetimes_[table_[key]].last = position;
    uses_.push_back({table_[key], position, setter});
  }

  void Assign(proto::RankPlan& rank) const {
    const Packing packing = PackSlots(lifetimes_);
    for (const auto& [lifetime, position, setter] : uses_) {
      (rank.mutable_actions(position)->*setter)(rank.slot_bytes_size() + packing.slots[lifetime]);
    }
    rank.mutable_slot_bytes()->Add(packing.slot_bytes.begin(), packing.slot_bytes.end());
  }

 private:
  struct Mention {
    int lifetime;
    int position;
    Setter setter;
  };
  std::vector<int>& table_;
  std::vector<Lifetime> lifetimes_;
  std::vector<Mention> uses_;
};

// The slot that `setter` names, from a task of kind `opener` to the end of its weight gradient.
void AddKeptSlots(const Pipeline& pipeline, Action::Kind opener, std::vector<int>& table,
                  proto::RankPlan& rank) {
  const bool activations = opener == Action::F;
  const Pool::Setter setter =
      activations ? &Action::set_activation_slot : &Action::set_gradient_slot;
  Pool pool(table);
  for (int position = 0; position < rank.actions_size(); ++position) {
    const Action& action = rank.actions(position);
    if (IsTransfer(action)) continue;
    const StageCost& stage = pipeline.stages[action.stage()];
    const int64_t bytes = activations ? stage.activation_bytes : stage.gradient_bytes;
    const int key = pipeline.Cell(action.stage(), action.microbatch());
    if (bytes == 0) continue;
    if (action.kind() == opener) {
      pool.Open(key, {.first = position, .owner = action.stage(), .bytes = bytes}, setter);
    } else if (activations || action.kind() == Action::W) {
      pool.Use(key, position, setter);
    }
  }
  pool.Assign(rank);
}

// For messages that are received, or handed from one stage of the rank to another. A micro-batch
// crosses a boundary forwards and then backwards, so one key serves both.
void AddInputSlots(const Pipeline& pipeline, std::vector<int>& table, proto::RankPlan& rank) {
  Pool pool(table);
  for (int position = 0; position < rank.actions_size(); ++position) {
    const Action& action = rank.actions(position);
    const auto open = [&](int boundary, Pool::Setter setter) {
      pool.Open(
          pipeline.Cell(boundary, action.microbatch()),
          {.first = position, .owner = boundary, .bytes = pipeline.stages[boundary].boundary_bytes},
          setter);
    };
    if (MovesParameters(action)) continue;
    if (action.kind() == Action::RECV) open(BoundaryOf(action), &Action::set_input_slot);
    if (IsTransfer(action) || action.kind() == Action::W) continue;
    const Task task = TaskOf(action);
    const int inward = task.stage - (task.is_forward() ? 1 : 0);
    if (inward >= 0 && inward + 1 < pipeline.stage_count()) {
      pool.Use(pipeline.Cell(inward, task.microbatch), position, &Action::set_input_slot);
    }
    const int consumer = ConsumerOf(pipeline, task);
    if (consumer >= 0 && pipeline.stages[consumer].rank == pipeline.stages[task.stage].rank) {
      open(std::min(task.stage, consumer), &Action::set_output_slot);
    }
  }
  pool.Assign(rank);
}

// The tasks whose results leave the rank take the slots in turn.
void AddSendSlots(const Pipeline& pipeline, std::vector<int>& table, proto::RankPlan& rank) {
  const int first = rank.slot_bytes_size();
  int sends = 0;
  for (Action& action : *rank.mutable_actions()) {
    if (action.kind() == Action::SEND && !MovesParameters(action)) {
      action.set_output_slot(table[pipeline.Cell(BoundaryOf(action), action.microbatch())]);
    }
    const int consumer = IsTransfer(action) ? -1 : ConsumerOf(pipeline, TaskOf(action));
    if (consumer < 0 || pipeline.stages[consumer].rank == pipeline.stages[action.stage()].rank) {
      continue;
    }
    const int boundary = std::min(action.stage(), consumer);
    const int slot = first + sends++ % kSendSlots;
    if (slot == rank.slot_bytes_size()) rank.add_slot_bytes(0);
    rank.set_slot_bytes(slot,
                        std::max(rank.slot_bytes(slot), pipeline.stages[boundary].boundary_bytes));
    action.set_output_slot(slot);
    table[pipeline.Cell(boundary, action.microbatch())] = slot;
  }
}

}  // namespace

proto::Plan Lower(const Pipeline& pipeline, const Order& order, std::string_view schedule) {
  proto::Plan plan;
  plan.set_format_version(plan.format_version());
  plan.set_schedule(std::string(schedule));
  plan.set_microbatches(pipeline.microbatches);
  plan.set_recompute(pipeline.recompute);
  plan.set_forward_only(pipeline.forward_only);
  plan.set_replicas(pipeline.replicas);
  plan.set_slices(pipeline.run_length);
  plan.set_replicas_together(pipeline.replicas_together);
  plan.set_piece_bytes(ReplicaRings(pipeline.replicas).PieceBytes());
  for (const StageCost& cost : pipeline.stages) {
    proto::Stage& stage = *plan.add_stages();
    stage.set_units(cost.layers + (&cost == &pipeline.stages.back() ? 1 : 0));
    if (cost.tail_units > 0) stage.set_head_slices(cost.tail_units);
    stage.set_chain_units(cost.units);
    stage.set_tied_bytes(cost.tied_bytes);
    stage.set_rank(cost.rank);
    stage.set_activation_bytes(cost.activation_bytes);
    stage.set_gradient_bytes(cost.gradient_bytes);
    stage.set_boundary_bytes(cost.boundary_bytes);
    stage.set_gradient_only_bytes(cost.gradient_only_bytes);
    stage.set_held_bytes(cost.held_bytes);
    stage.set_tied_uses(cost.tied_uses);
  }
  for (int rank = 0; rank < pipeline.ranks; ++rank) plan.add_ranks();
  AddActions(pipeline, order, plan);
  std::vector<int> table(pipeline.cells());
  for (proto::RankPlan& rank : *plan.mutable_ranks()) {
    AddKeptSlots(pipeline, Action::F, table, rank);
    AddKeptSlots(pipeline, Action::B, table, rank);
    AddInputSlots(pipeline, table, rank);
    AddSendSlots(pipeline, table, rank);
    GroupSendsWithReceives(rank);
  }
  if (!pipeline.forward_only) AddClosingTransfers(pipeline, plan);
  return plan;
}

}  // namespace deeppipe
