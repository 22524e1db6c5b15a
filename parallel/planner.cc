#include "parallel/planner.h"

#include <glog/logging.h>

#include "parallel/plan/lowering.h"
#include "parallel/plan/validator.h"
#include "parallel/schedule/constraints.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/schedule/schedules.h"
#include "parallel/schedule/search/layout_search.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

int UnitCount(const Chain& chain) { return static_cast<int>(chain.units.size()); }

proto::Plan Validated(proto::Plan plan, const Chain& chain) {
  const Fault fault = FindPlanFault(plan, UnitCount(chain));
  CHECK(!fault) << fault.value_or("");
  return plan;
}

proto::Plan ChoosePlan(const Chain& chain, const Machines& machines,
                       const proto::PipelineConfig& config, int microbatches) {
  if (!config.plan().empty()) return ReadPlanFile(chain, machines, config, microbatches);
  const Constraints constraints =
      ReadConstraints(config, UnitCount(chain), machines.ranks, microbatches);
  if (constraints.schedule == kAutoSchedule)
    return SearchPlan(chain, machines, constraints, microbatches);
  const Layout layout =
      BalancedLayout(chain, constraints, machines.ranks, PlacementOf(constraints.schedule));
  const Pipeline pipeline = MakePipeline(chain, machines, layout, microbatches);
  return Lower(pipeline, NamedOrder(constraints.schedule, pipeline), WordOf(constraints.schedule));
}

proto::Plan PlanForward(const Chain& chain, const Machines& machines, const Layout& layout,
                        int microbatches) {
  Pipeline pipeline = MakePipeline(chain, machines, layout, microbatches);
  pipeline.forward_only = true;
  // With equal times no rank is expected to run ahead, so none is given slots to do so.
  for (StageCost& stage : pipeline.stages) {
    stage.forward = 1;
    stage.link = 0;
    stage.activation_bytes = 0;
    stage.gradient_bytes = 0;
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
      ReadConstraints(pipeline, UnitCount(chain), machines.ranks, microbatches);
  constraints.recompute = false;
  const Layout layout =
      BalancedLayout(chain, constraints, machines.ranks, PlacementOf(constraints.schedule));
  proto::Plan plan = PlanForward(chain, machines, layout, microbatches);
  CheckFits(chain, machines, plan);
  return plan;
}

}  // namespace deeppipe
