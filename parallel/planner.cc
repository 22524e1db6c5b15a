#include "parallel/planner.h"

#include <glog/logging.h>

#include <utility>

#include "parallel/plan/lowering.h"
#include "parallel/plan/validator.h"
#include "parallel/schedule/constraints.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/schedule/schedules.h"
#include "parallel/schedule/search/dispatch.h"
#include "parallel/schedule/search/layout_search.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

int UnitCount(const Chain& chain) { return static_cast<int>(chain.units.size()); }

proto::Plan Validated(proto::Plan plan, const Chain& chain) {
  const Fault fault = FindPlanFault(plan, UnitCount(chain));
  CHECK(!fault) << fault.value_or("");
  return plan;
}

proto::Plan NamedPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                      int microbatches, double memory_share = 0) {
  const Schedule schedule = constraints.schedule;
  const Layout layout =
      BalancedLayout(chain, constraints, machines.ranks, PlacementOf(schedule), memory_share);
  const Pipeline pipeline = MakePipeline(chain, machines, layout, microbatches);
  return Lower(pipeline, NamedOrder(schedule, pipeline), WordOf(schedule));
}

// The counts of chunks under which a named schedule is still itself.
std::vector<int> OpenChunks(const Chain& chain, const Constraints& constraints, int ranks,
                            int microbatches) {
  const int usual = WithDefaults(constraints, chain.shape(), ranks).chunks.value_or(1);
  const bool interleaved = constraints.schedule == proto::PipelineConfig::INTERLEAVED;
  const bool open = interleaved || constraints.schedule == proto::PipelineConfig::ZERO_BUBBLE;
  std::vector<int> counts = {usual};
  for (int count = 2; count <= kMaxNamedChunks && open && !constraints.chunks; count *= 2) {
    const int64_t stages = int64_t{count} * ranks;
    if (count != usual && stages <= UnitCount(chain) &&
        stages * microbatches <= kMaxStageMicrobatches) {
      counts.push_back(count);
    }
  }
  return counts;
}

// A named schedule takes its defaults if they fit. Otherwise it takes the fastest of the settings
// that the user has left open.
proto::Plan PlanNamed(const Chain& chain, const Machines& machines, const Constraints& constraints,
                      int microbatches) {
  proto::Plan best = NamedPlan(
      chain, machines, WithDefaults(constraints, chain.shape(), machines.ranks), microbatches);
  if (Fits(chain, machines, best)) return best;
  double best_seconds = kForever;
  for (const bool recompute : {false, true}) {
    if (constraints.recompute.value_or(recompute) != recompute) continue;
    for (const int chunks : OpenChunks(chain, constraints, machines.ranks, microbatches)) {
      const Constraints tried = {constraints.schedule, chunks, constraints.units, recompute};
      for (const double memory_share : kMemoryShares) {
        proto::Plan plan = NamedPlan(chain, machines, tried, microbatches, memory_share);
        if (!Fits(chain, machines, plan)) continue;
        if (const double seconds = TimeStep(chain, machines, plan).end; seconds < best_seconds) {
          best = std::move(plan);
          best_seconds = seconds;
        }
        break;
      }
    }
  }
  return best;
}

proto::Plan ChoosePlan(const Chain& chain, const Machines& machines,
                       const proto::PipelineConfig& config, int microbatches) {
  if (!config.plan().empty()) return ReadPlanFile(chain, machines, config, microbatches);
  const Constraints constraints =
      ReadConstraints(config, chain.shape(), machines.ranks, microbatches);
  return (constraints.schedule == kAutoSchedule ? SearchPlan : PlanNamed)(
      chain, machines, constraints, microbatches);
}

proto::Plan PlanForward(const Chain& chain, const Machines& machines, const Layout& layout,
                        int microbatches) {
  Pipeline pipeline = MakePipeline(chain, machines, layout, microbatches);
  pipeline.forward_only = true;
  // With equal times no rank is expected to run ahead, so none is given slots to do so.
  for (StageCost& stage : pipeline.stages) {
    stage.forward = 1;
    stage.forward_growth = stage.link_forward = 0;
    stage.boundary_bytes -= std::exchange(stage.gradient_only_bytes, 0);
    stage.activation_bytes = stage.gradient_bytes = stage.held_bytes = 0;
  }
  return Validated(Lower(pipeline, ForwardOrder(pipeline), "forward"), chain);
}

}  // namespace

proto::Plan PlanTraining(const Chain& chain, const Machines& machines,
                         const proto::PipelineConfig& pipeline, int microbatches) {
  proto::Plan plan = ChoosePlan(chain, machines, pipeline, microbatches);
  CheckFits(chain, machines, plan);
  return Validated(std::move(plan), chain);
}

proto::Plan PlanValidation(const Chain& chain, const Machines& machines,
                           const proto::Plan& training) {
  return PlanForward(chain, machines, LayoutOf(training), training.microbatches());
}

proto::Plan PlanInference(const Chain& chain, const Machines& machines,
                          const proto::PipelineConfig& pipeline, int microbatches) {
  Constraints constraints =
      WithDefaults(ReadConstraints(pipeline, chain.shape(), machines.ranks, microbatches),
                   chain.shape(), machines.ranks);
  constraints.recompute = false;
  const Layout layout =
      BalancedLayout(chain, constraints, machines.ranks, PlacementOf(constraints.schedule));
  proto::Plan plan = PlanForward(chain, machines, layout, microbatches);
  CheckFits(chain, machines, plan);
  return plan;
}

}  // namespace deeppipe
