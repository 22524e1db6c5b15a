// The validator's checks of transfers and slots.
#include <fmt/format.h>

#include <map>
#include <tuple>
#include <utility>

#include "parallel/plan/shards.h"
#include "parallel/plan/validator.h"
#include "parallel/simulate/simulator.h"

namespace deeppipe {
namespace {

using proto::Action;

// Follows what each slot of one rank holds through the rank's list.
class SlotWalk {
 public:
  SlotWalk(const Pipeline& pipeline, const proto::RankPlan& plan)
      : pipeline_(pipeline), plan_(plan), slots_(plan.slot_bytes_size()) {}

  // Whether the action finds its inputs, and room for its results.
  bool Step(const Action& action) {
    if (IsTransfer(action)) return MovesParameters(action) || Transfer(action);
    const Task task = TaskOf(action);
    const StageCost& stage = pipeline_.stages[task.stage];
    const Content activations = {kKeptActivations, task.stage, task.microbatch};
    const Content gradients = {kKeptGradients, task.stage, task.microbatch};
    // Results are placed before inputs are freed, so that the two cannot be one slot.
    if (task.is_forward() && stage.activation_bytes > 0 &&
        !Fill(action.activation_slot(), activations, stage.activation_bytes)) {
      return false;
    }
    if (task.kind == Action::B && stage.gradient_bytes > 0 &&
        !Fill(action.gradient_slot(), gradients, stage.gradient_bytes)) {
      return false;
    }
    if (task.kind != Action::W && !PassMessages(action)) return false;
    if (task.kind == Action::W && stage.gradient_bytes > 0 &&
        !Free(action.gradient_slot(), gradients)) {
      return false;
    }
    if (stage.activation_bytes == 0) return true;
    return task.has_weight_gradient() ? Free(action.activation_slot(), activations)
                                      : Holds(action.activation_slot(), activations);
  }

 private:
  enum What { kNothing, kKeptActivations, kKeptGradients, kForwardMessage, kBackwardMessage };
  struct Content {
    What what = kNothing;
    int stage = 0;  // That made it.
    int microbatch = 0;
    bool operator==(const Content&) const = default;
  };
  struct Slot {
    Content content;
    bool sent_from = false;  // Only compute waits for a send to end, and only for its output.
  };

  bool Exists(int slot) const { return slot >= 0 && slot < plan_.slot_bytes_size(); }
  bool Holds(int slot, const Content& content) const {
    return Exists(slot) && slots_[slot].content == content;
  }

  bool Fill(int slot, const Content& content, int64_t bytes, bool as_output = false) {
    if (!Holds(slot, {}) || plan_.slot_bytes(slot) < bytes) return false;
    slots_[slot].content = content;
    return as_output || !slots_[slot].sent_from;
  }

  bool Free(int slot, const Content& content) {
    if (!Holds(slot, content)) return false;
    slots_[slot].content = {};
    return true;
  }

  bool PassMessages(const Action& action) {
    const int direction = action.kind() == Action::F ? 1 : -1;
    const What what = direction > 0 ? kForwardMessage : kBackwardMessage;
    const auto exists = [&](int stage) { return stage >= 0 && stage < pipeline_.stage_count(); };
    const int consumer = action.stage() + direction;
    const int producer = action.stage() - direction;
    const bool output_placed =
        exists(consumer)
            ? Fill(action.output_slot(), {what, action.stage(), action.microbatch()},
                   pipeline_.stages[std::min(action.stage(), consumer)].boundary_bytes, true)
            : action.output_slot() < 0;
    return output_placed &&
           (exists(producer) ? Free(action.input_slot(), {what, producer, action.microbatch()})
                             : action.input_slot() < 0);
  }

  bool Transfer(const Action& action) {
    const Content content = {
        action.payload() == Action::ACTIVATION ? kForwardMessage : kBackwardMessage, action.stage(),
        action.microbatch()};
    const int boundary = BoundaryOf(action);
    if (boundary < 0 || boundary >= pipeline_.stage_count()) return false;
    if (action.kind() == Action::RECV) {
      return Fill(action.input_slot(), content, pipeline_.stages[boundary].boundary_bytes);
    }
    if (!Free(action.output_slot(), content)) return false;
    slots_[action.output_slot()].sent_from = true;
    return true;
  }

  const Pipeline& pipeline_;
  const proto::RankPlan& plan_;
  std::vector<Slot> slots_;
};

Fault FindSlotFault(const proto::Plan& plan, const Pipeline& pipeline) {
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    SlotWalk walk(pipeline, plan.ranks(rank));
    for (const Action& action : plan.ranks(rank).actions()) {
      if (walk.Step(action)) continue;
      return fmt::format("{} names a slot that is too small, is in use, or lacks what it needs",
                         DescribeAction(rank, action));
    }
  }
  return std::nullopt;
}

int RingSize(const proto::Plan& plan, const Action& action) {
  return ReplicaRings(plan.replicas()).Size(action.across_groups());
}

bool HasValidPeer(const proto::Plan& plan, int rank, const Action& action) {
  const bool for_replica =
      action.payload() == Action::REPLICA_GRADIENT || action.payload() == Action::REPLICA_WEIGHTS;
  if (for_replica)
    return 0 < action.replica_offset() && action.replica_offset() < RingSize(plan, action);
  return !IsBetweenReplicas(action) && 0 <= action.peer() && action.peer() < plan.ranks_size() &&
         action.peer() != rank;
}

bool MayShareGroup(const Action& before, const Action& action) {
  if (IsBetweenReplicas(before)) {
    return action.payload() == before.payload() && action.stage() == before.stage() &&
           action.closing() == before.closing() && action.across_groups() == before.across_groups();
  }
  return before.kind() == Action::SEND && action.kind() == Action::RECV &&
         !MovesParameters(before) && !MovesParameters(action);
}

// Messages have no tags, so the n-th that one rank sends to another is the n-th that it receives.
Fault FindMatchFault(const proto::Plan& plan, Phase phase) {
  using Message = std::tuple<int, int, int, int, bool, bool>;
  // By the sender, the receiver, and how many replicas further on the receiver is.
  std::map<std::tuple<int, int, int>, std::pair<std::vector<Message>, std::vector<Message>>> links;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const Action* in_group = nullptr;
    for (const Action& action : ActionsOf(plan.ranks(rank), phase)) {
      if (in_group != nullptr && !MayShareGroup(*in_group, action)) {
        return fmt::format("{} cannot be in a group with the action before it",
                           DescribeAction(rank, action));
      }
      in_group = action.with_next() ? &action : nullptr;
      if (phase != Phase::kPipeline && !MovesParameters(action)) {
        return fmt::format("{} comes after the pipeline's end", DescribeAction(rank, action));
      }
      if (!IsTransfer(action)) continue;
      if (!HasValidPeer(plan, rank, action)) {
        return fmt::format("{} has no valid peer", DescribeAction(rank, action));
      }
      const int offset = action.replica_offset();
      const int ring = RingSize(plan, action);
      const int peer = offset != 0 ? rank : action.peer();
      auto& messages = action.kind() == Action::SEND
                           ? links[{rank, peer, offset}].first
                           : links[{peer, rank, (ring - offset) % ring}].second;
      messages.emplace_back(action.payload(), action.stage(), action.microbatch(),
                            action.tied_use(), action.closing(), action.across_groups());
    }
    if (in_group != nullptr) return fmt::format("rank {} ends in the middle of a group", rank);
  }
  for (const auto& [link, messages] : links) {
    if (messages.first == messages.second) continue;
    const auto [from, to, offset] = link;
    return fmt::format("rank {}{} does not receive what rank {} sends it, in the same order", to,
                       offset != 0 ? " of another replica" : "", from);
  }
  return std::nullopt;
}

Fault FindDeadlock(const proto::Plan& plan, Phase phase) {
  const std::optional<ActionPlace> stuck = FindStuckAction(plan, phase);
  if (!stuck) return std::nullopt;
  return fmt::format(
      "the transfers deadlock: {} waits for ever",
      DescribeAction(stuck->rank, ActionsOf(plan.ranks(stuck->rank), phase)[stuck->position]));
}

}  // namespace

Fault FindPlanFault(const proto::Plan& plan, int units) {
  if (Fault fault = FindLayoutFault(LayoutOf(plan), units, plan.ranks_size())) return fault;
  const Pipeline pipeline = ShapeOf(plan);
  if (Fault fault = FindOrderFault(pipeline, OrderOf(plan))) return fault;
  for (const Phase phase : kPhases) {
    if (Fault fault = FindMatchFault(plan, phase)) return fault;
  }
  if (Fault fault = FindSlotFault(plan, pipeline)) return fault;
  for (const Phase phase : kPhases) {
    if (Fault fault = FindDeadlock(plan, phase)) return fault;
  }
  return plan.forward_only() ? std::nullopt : FindParameterFault(plan);
}

}  // namespace deeppipe
