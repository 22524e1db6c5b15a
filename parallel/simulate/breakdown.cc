#include "parallel/simulate/breakdown.h"

#include <algorithm>
#include <numeric>

#include "parallel/schedule/partition.h"
#include "parallel/simulate/order_timing.h"
#include "parallel/simulate/simulator.h"
#include "parallel/simulate/step_cost.h"

namespace deeppipe {
namespace {

double MakespanOverFreeLinks(const Chain& chain, const proto::Plan& plan) {
  const Pipeline pipeline =
      MakePipeline(chain, {.ranks = plan.ranks_size()}, LayoutOf(plan), plan.microbatches());
  return TimeOrder(pipeline, OrderOf(plan)).makespan;
}

void FindHeaviestUnit(const Chain& chain, const proto::Plan& plan, Breakdown& breakdown) {
  const std::vector<double> seconds = UnitSeconds(chain, plan.recompute());
  double heaviest = 0;
  int unit = 0;
  for (const proto::Stage& stage : plan.stages()) {
    for (int i = 0; i < stage.units(); ++i, ++unit) {
      if (stage.rank() != breakdown.busiest_rank || seconds[unit] <= heaviest) continue;
      heaviest = seconds[unit];
      breakdown.heaviest_unit = unit;
      breakdown.heaviest_unit_share = heaviest * plan.microbatches() / breakdown.busiest_seconds;
    }
  }
}

}  // namespace

Breakdown BreakDown(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const Timeline timeline = Simulate(chain, machines, plan);
  Breakdown breakdown{.optimizer_seconds = OptimizerSeconds(chain, LayoutOf(plan)),
                      .replica_seconds = ReplicaSeconds(chain, machines, plan, timeline)};
  std::vector<double> busy(plan.ranks_size());
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      if (IsTransfer(plan.ranks(rank).actions(position))) continue;
      busy[rank] += timeline[rank][position].seconds();
      breakdown.pipeline_seconds =
          std::max(breakdown.pipeline_seconds, timeline[rank][position].end);
    }
  }
  const double whole = breakdown.pipeline_seconds;
  breakdown.tied_seconds = EndOf(timeline) - whole;
  if (whole <= 0) return breakdown;
  breakdown.busiest_rank = static_cast<int>(std::ranges::max_element(busy) - busy.begin());
  breakdown.busiest_seconds = busy[breakdown.busiest_rank];
  const double mean = std::accumulate(busy.begin(), busy.end(), 0.0) / plan.ranks_size();
  const double ideal = MakespanOverFreeLinks(chain, plan);
  breakdown.imbalance = std::max(0.0, breakdown.busiest_seconds - mean) / whole;
  breakdown.fill_and_drain = std::max(0.0, ideal - breakdown.busiest_seconds) / whole;
  breakdown.links = std::max(0.0, whole - ideal) / whole;
  FindHeaviestUnit(chain, plan, breakdown);
  return breakdown;
}

}  // namespace deeppipe
