#include "parallel/simulate/step_cost.h"

#include <algorithm>
#include <map>

namespace deeppipe {

std::vector<double> RankOptimizerSeconds(const Chain& chain, const Layout& layout) {
  std::vector<double> seconds(std::ranges::max(layout.stage_ranks) + 1,
                              chain.rank_overhead_seconds);
  std::vector<bool> holds_tied(seconds.size());
  auto unit = chain.units.begin();
  for (size_t stage = 0; stage < layout.units.size(); ++stage) {
    const int rank = layout.stage_ranks[stage];
    for (int i = 0; i < layout.units[stage]; ++i, ++unit) {
      seconds[rank] += unit->optimizer_seconds;
      if (unit->tied && !holds_tied[rank]) seconds[rank] += chain.tied_optimizer_seconds;
      if (unit->tied) holds_tied[rank] = true;
    }
  }
  return seconds;
}

double OptimizerSeconds(const Chain& chain, const Layout& layout) {
  return std::ranges::max(RankOptimizerSeconds(chain, layout));
}

double TiedSeconds(const Chain& chain, const Machines& machines, const Pipeline& pipeline) {
  std::map<int, int> uses;  // By rank.
  for (const StageCost& stage : pipeline.stages) {
    if (stage.tied_uses > 0) uses[stage.rank] += stage.tied_uses;
  }
  double seconds = 0;
  for (const auto& from : uses) {
    for (const auto& to : uses) {
      if (from.first == to.first) continue;
      const Link& link = machines.Between(from.first, to.first);
      seconds += from.second * link.Seconds(chain.tied_gradient_bytes);
    }
  }
  return seconds;
}

double ReplicaSeconds(const Chain& chain, const Machines& machines, const proto::Plan& plan,
                      const Timeline& timeline) {
  if (machines.replicas == 1) return 0;
  // A rank sends a share to each other replica and receives one from it, a message at a time.
  const auto exchange = [&](int64_t bytes) {
    return 2 * (machines.replicas - 1) *
           machines.between_replicas.Seconds(bytes / machines.replicas);
  };
  std::vector<double> by_stage;
  std::vector<double> tied(plan.ranks_size());
  auto unit = chain.units.begin();
  for (const proto::Stage& stage : plan.stages()) {
    int64_t bytes = 0;
    for (int i = 0; i < stage.units(); ++i) bytes += (unit++)->parameter_bytes;
    by_stage.push_back(bytes > 0 ? exchange(bytes) : 0);
    if (stage.tied_uses() > 0) tied[stage.rank()] = exchange(chain.tied_gradient_bytes);
  }
  const double end = EndOf(timeline);
  double gradients_end = end;
  double weights = 0;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    double free_at = 0;
    double total = tied[rank];
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      const proto::Action& action = plan.ranks(rank).actions(position);
      if (!TaskOf(action).has_weight_gradient()) continue;
      if (action.microbatch() + 1 < plan.microbatches()) continue;
      free_at = std::max(free_at, timeline[rank][position].end) + by_stage[action.stage()];
      total += by_stage[action.stage()];
    }
    if (tied[rank] > 0) free_at = std::max(free_at, end) + tied[rank];
    gradients_end = std::max(gradients_end, free_at);
    weights = std::max(weights, total);
  }
  return gradients_end - end + weights;
}

double StepSeconds(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const Timeline timeline = Simulate(chain, machines, plan);
  return EndOf(timeline) + OptimizerSeconds(chain, LayoutOf(plan)) +
         ReplicaSeconds(chain, machines, plan, timeline);
}

}  // namespace deeppipe
