#include "parallel/simulate/breakdown.h"

#include <algorithm>
#include <numeric>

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

// Of the time between the pipeline's end and the step's, the part that a free exchange would save.
double ReplicaSeconds(const Chain& chain, Machines machines, const proto::Plan& plan,
                      const StepTiming& step) {
  if (machines.replicas == 1) return 0;
  machines.between_replicas = machines.between_groups = {};
  const StepTiming free = TimeStep(chain, machines, plan);
  return std::max(0.0, (step.end - step.passes_end) - (free.end - free.passes_end));
}

}  // namespace

Breakdown BreakDown(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const Pipeline pipeline = MakePipeline(chain, machines, LayoutOf(plan), plan.microbatches());
  const StepTiming step = TimeStep(chain, machines, plan);
  const double whole = step.passes_end;
  Breakdown breakdown{.pipeline_seconds = whole,
                      .optimizer_seconds = OptimizerSeconds(chain, pipeline),
                      .replica_seconds = ReplicaSeconds(chain, machines, plan, step),
                      .floor_seconds = PathSeconds(pipeline, !pipeline.recompute)};
  breakdown.tied_seconds = std::max(0.0, step.end - breakdown.step_seconds());
  std::vector<double> busy(plan.ranks_size());
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      if (IsTransfer(plan.ranks(rank).actions(position))) continue;
      busy[rank] += step.timeline[rank][position].seconds();
    }
  }
  if (whole <= 0) return breakdown;
  breakdown.busiest_rank = static_cast<int>(std::ranges::max_element(busy) - busy.begin());
  breakdown.busiest_seconds = busy[breakdown.busiest_rank];
  const double mean = std::accumulate(busy.begin(), busy.end(), 0.0) / plan.ranks_size();
  const double ideal = MakespanOverFreeLinks(chain, plan);
  breakdown.imbalance = std::max(0.0, breakdown.busiest_seconds - mean) / whole;
  breakdown.fill_and_drain = std::max(0.0, ideal - breakdown.busiest_seconds) / whole;
  breakdown.links = std::max(0.0, whole - ideal) / whole;
  return breakdown;
}

}  // namespace deeppipe
