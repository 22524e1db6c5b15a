// The validator's checks of the transfers that move parameters and their gradients.
#include <fmt/format.h>

#include <set>
#include <tuple>
#include <vector>

#include "parallel/plan/shards.h"
#include "parallel/plan/validator.h"

namespace deeppipe {
namespace {

using proto::Action;

// A rank's send: its phase, payload and stage, its peer or replica offset, and its tied use or
// whether its ring is across the groups.
using Send = std::tuple<Phase, Action::Payload, int, int, int>;

std::vector<int> StagesOfUses(const proto::Plan& plan) {
  std::vector<int> stages;
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    stages.insert(stages.end(), plan.stages(stage).tied_uses(), stage);
  }
  return stages;
}

// By rank.
std::vector<std::set<Send>> NeededSends(const proto::Plan& plan, const std::vector<int>& uses) {
  std::vector<std::set<Send>> sends(plan.ranks_size());
  for (int stage = 0; const proto::Stage& held : plan.stages()) {
    const int owner = held.rank();
    const bool tied = held.tied_bytes() > 0;
    for (const bool across : {false, true}) {
      for (int offset = 1; offset < ReplicaRings(plan.replicas()).Size(across); ++offset) {
        sends[owner].emplace(tied ? Phase::kAfterTiedSum : Phase::kPipeline,
                             Action::REPLICA_GRADIENT, stage, offset, across);
        sends[owner].emplace(Phase::kAfterUpdate, Action::REPLICA_WEIGHTS, stage, offset, across);
      }
    }
    for (int use = 0; use < std::ssize(uses) && tied; ++use) {
      const int user = plan.stages(uses[use]).rank();
      if (user == owner) continue;
      sends[user].emplace(Phase::kPipeline, Action::TIED_GRADIENT, stage, owner, use);
      sends[owner].emplace(Phase::kAfterUpdate, Action::TIED_WEIGHTS, stage, user, 0);
    }
    ++stage;
  }
  return sends;
}

// `needed` is what the rank must send, once each.
Fault FindSendFault(const proto::Plan& plan, int rank, const std::vector<int>& uses,
                    std::set<Send> needed) {
  const Pipeline pipeline = {.microbatches = plan.microbatches(), .run_length = plan.slices()};
  std::set<int> finished;  // The stages whose gradients are whole.
  bool passing_on = false;
  for (const Phase phase : kPhases) {
    for (const Action& action : ActionsOf(plan.ranks(rank), phase)) {
      if (pipeline.EndsStage(TaskOf(action))) finished.insert(action.stage());
      if (!MovesParameters(action)) continue;
      if (passing_on && action.payload() == Action::REPLICA_WEIGHTS) {
        return fmt::format("{} comes after the rank has passed the shared table's rows on",
                           DescribeAction(rank, action));
      }
      if (action.kind() != Action::SEND) continue;
      passing_on |= action.payload() == Action::TIED_WEIGHTS;
      const int peer = IsBetweenReplicas(action) ? action.replica_offset() : action.peer();
      const int detail =
          IsBetweenReplicas(action) ? int{action.across_groups()} : action.tied_use();
      if (needed.erase({phase, action.payload(), action.stage(), peer, detail}) == 0) {
        return fmt::format("{} is needless, or in the wrong list", DescribeAction(rank, action));
      }
      // Gradients go within the groups first, and weights across them.
      const bool goes_second =
          action.across_groups() == (action.payload() == Action::REPLICA_GRADIENT);
      if (IsBetweenReplicas(action) && goes_second &&
          needed.contains({phase, action.payload(), action.stage(), 1, 1 - detail})) {
        return fmt::format("{} comes before that of the other ring", DescribeAction(rank, action));
      }
      const bool of_use = action.payload() == Action::TIED_GRADIENT;
      if (!finished.contains(of_use ? uses[action.tied_use()] : action.stage())) {
        return fmt::format("{} comes before that gradient is whole", DescribeAction(rank, action));
      }
    }
  }
  if (needed.empty()) return std::nullopt;
  Action missing;
  missing.set_payload(std::get<Action::Payload>(*needed.begin()));
  missing.set_stage(std::get<2>(*needed.begin()));
  return fmt::format("rank {} never sends {}", rank, DescribePayload(missing));
}

}  // namespace

Fault FindParameterFault(const proto::Plan& plan) {
  const std::vector<int> uses = StagesOfUses(plan);
  std::vector<std::set<Send>> needed = NeededSends(plan, uses);
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (Fault fault = FindSendFault(plan, rank, uses, std::move(needed[rank]))) return fault;
  }
  return std::nullopt;
}

}  // namespace deeppipe
