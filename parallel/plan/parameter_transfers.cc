#include "parallel/plan/parameter_transfers.h"

#include <algorithm>
#include <vector>

#include "parallel/plan/shards.h"

namespace deeppipe {
namespace {

using proto::Action;

Action& AddTransfer(Action::Kind kind, int stage, Action::Payload payload, Actions& actions) {
  Action& action = *actions.Add();
  action.set_kind(kind);
  action.set_stage(stage);
  action.set_payload(payload);
  return action;
}

// The rank of each use, in model order.
std::vector<int> RanksOfUses(const Pipeline& pipeline) {
  std::vector<int> ranks;
  for (const StageCost& stage : pipeline.stages) {
    ranks.insert(ranks.end(), stage.tied_uses, stage.rank);
  }
  return ranks;
}

// The last use goes first: its gradient is the first to be whole.
void AddTiedGradients(const Pipeline& pipeline, proto::Plan& plan) {
  const std::vector<int> users = RanksOfUses(pipeline);
  for (int use = static_cast<int>(users.size()) - 1; use >= 0; --use) {
    for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
      const int owner = pipeline.stages[stage].rank;
      if (pipeline.stages[stage].tied_bytes == 0 || owner == users[use]) continue;
      const auto add = [&](Action::Kind kind, int rank, int peer) {
        Action& action = AddTransfer(kind, stage, Action::TIED_GRADIENT,
                                     *plan.mutable_ranks(rank)->mutable_actions());
        action.set_peer(peer);
        action.set_tied_use(use);
      };
      add(Action::SEND, users[use], owner);
      add(Action::RECV, owner, users[use]);
    }
  }
}

void AddTiedWeights(const Pipeline& pipeline, proto::Plan& plan) {
  std::vector<int> users = RanksOfUses(pipeline);
  std::ranges::sort(users);
  users.erase(std::unique(users.begin(), users.end()), users.end());
  for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
    const int owner = pipeline.stages[stage].rank;
    for (const int user : users) {
      if (pipeline.stages[stage].tied_bytes == 0 || owner == user) continue;
      const auto add = [&](Action::Kind kind, int rank, int peer) {
        AddTransfer(kind, stage, Action::TIED_WEIGHTS,
                    *plan.mutable_ranks(rank)->mutable_after_update())
            .set_peer(peer);
      };
      add(Action::SEND, owner, user);
      add(Action::RECV, user, owner);
    }
  }
}

}  // namespace

void AddExchange(int replicas, int stage, Action::Payload payload, Actions& actions) {
  const bool gradients = payload == Action::REPLICA_GRADIENT;
  for (const bool across : {!gradients, gradients}) {
    const int size = ReplicaRings(replicas).Size(across);
    const auto add = [&](Action::Kind kind, int offset, bool with_next) {
      Action& action = AddTransfer(kind, stage, payload, actions);
      action.set_replica_offset(offset);
      action.set_across_groups(across);
      action.set_with_next(with_next);
    };
    for (int round = 1; round < size; ++round) {
      add(Action::SEND, round, true);
      add(Action::RECV, size - round, round + 1 < size);
    }
  }
}

void AddClosingTransfers(const Pipeline& pipeline, proto::Plan& plan) {
  AddTiedGradients(pipeline, plan);
  for (int stage = 0; stage < pipeline.stage_count(); ++stage) {
    proto::RankPlan& rank = *plan.mutable_ranks(pipeline.stages[stage].rank);
    if (pipeline.stages[stage].tied_bytes > 0) {
      AddExchange(pipeline.replicas, stage, Action::REPLICA_GRADIENT,
                  *rank.mutable_after_tied_sum());
    }
    AddExchange(pipeline.replicas, stage, Action::REPLICA_WEIGHTS, *rank.mutable_after_update());
  }
  AddTiedWeights(pipeline, plan);
  for (proto::RankPlan& rank : *plan.mutable_ranks()) {
    for (Actions* actions :
         {rank.mutable_actions(), rank.mutable_after_tied_sum(), rank.mutable_after_update()}) {
      for (auto last = actions->rbegin(); last != actions->rend() && MovesParameters(*last);
           ++last) {
        last->set_closing(true);
      }
    }
  }
}

}  // namespace deeppipe
