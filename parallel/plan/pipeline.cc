#include "parallel/plan/pipeline.h"

#include <fmt/format.h>

#include <span>

#include "runtime/error.h"

namespace deeppipe {
namespace {

StageCost SumUnits(std::span<const Unit> units, bool recompute) {
  StageCost stage{.units = static_cast<int>(units.size())};
  for (const Unit& unit : units) {
    stage.tied_uses += unit.tied ? 1 : 0;
    stage.forward += unit.forward_seconds;
    stage.input_gradient += unit.input_gradient_seconds + unit.split_seconds;
    stage.weight_gradient += unit.weight_gradient_seconds;
    stage.backward += unit.input_gradient_seconds + unit.weight_gradient_seconds +
                      (recompute ? unit.recompute_seconds : 0);
    stage.activation_bytes += recompute ? unit.recompute_activation_bytes : unit.activation_bytes;
    stage.gradient_bytes += recompute ? 0 : unit.gradient_bytes;
  }
  return stage;
}

}  // namespace

void CheckPlanSize(int64_t stages, int64_t microbatches, const std::string& keys) {
  if (stages <= kMaxStageMicrobatches && stages * microbatches <= kMaxStageMicrobatches) return;
  throw UserError(
      "{} stages with {} micro-batches are too many to plan: their product may be at most {}. "
      "Lower {}",
      stages, microbatches, kMaxStageMicrobatches, keys);
}

std::vector<int> Place(Placement placement, int ranks, int chunks) {
  std::vector<int> placed;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const bool returning = placement == Placement::kV && chunk % 2 == 1;
    for (int rank = 0; rank < ranks; ++rank) placed.push_back(returning ? ranks - 1 - rank : rank);
  }
  return placed;
}

Pipeline MakePipeline(const Chain& chain, const Machines& machines, const Layout& layout,
                      int microbatches) {
  Pipeline pipeline{
      .ranks = machines.ranks, .microbatches = microbatches, .recompute = layout.recompute};
  std::span<const Unit> rest = chain.units;
  for (size_t index = 0; index < layout.units.size(); ++index) {
    const std::span<const Unit> units = rest.first(layout.units[index]);
    rest = rest.subspan(units.size());
    StageCost stage = SumUnits(units, layout.recompute);
    stage.rank = layout.stage_ranks[index];
    stage.activation_bytes += chain.slot_overhead_bytes;
    if (index + 1 < layout.units.size()) {
      stage.boundary_bytes = units.back().boundary_bytes;
      const int next = layout.stage_ranks[index + 1];
      if (next != stage.rank) {
        stage.link = machines.Between(stage.rank, next).Seconds(stage.boundary_bytes);
      }
    }
    const int64_t inward = index == 0 ? 0 : pipeline.stages.back().boundary_bytes;
    const double copies =
        chain.boundary_seconds_per_byte * static_cast<double>(inward + stage.boundary_bytes);
    for (double* seconds : {&stage.forward, &stage.input_gradient, &stage.backward}) {
      *seconds += copies;
    }
    pipeline.stages.push_back(stage);
  }
  return pipeline;
}

Pipeline ShapeOf(const proto::Plan& plan) {
  Pipeline pipeline{.ranks = plan.ranks_size(),
                    .microbatches = plan.microbatches(),
                    .recompute = plan.recompute(),
                    .forward_only = plan.forward_only()};
  for (const proto::Stage& stage : plan.stages()) {
    pipeline.stages.push_back({.rank = stage.rank(),
                               .units = stage.units(),
                               .tied_uses = stage.tied_uses(),
                               .activation_bytes = stage.activation_bytes(),
                               .gradient_bytes = stage.gradient_bytes(),
                               .boundary_bytes = stage.boundary_bytes()});
  }
  return pipeline;
}

Layout LayoutOf(const proto::Plan& plan) {
  Layout layout{.recompute = plan.recompute()};
  for (const proto::Stage& stage : plan.stages()) {
    layout.units.push_back(stage.units());
    layout.stage_ranks.push_back(stage.rank());
  }
  return layout;
}

Order OrderOf(const proto::Plan& plan) {
  Order order(plan.ranks_size());
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (const proto::Action& action : plan.ranks(rank).actions()) {
      if (!IsTransfer(action)) order[rank].push_back(TaskOf(action));
    }
  }
  return order;
}

std::string Describe(const Task& task) {
  return fmt::format("{} of stage {}, micro-batch {}", proto::Action::Kind_Name(task.kind),
                     task.stage, task.microbatch);
}

std::string DescribePayload(const proto::Action& transfer) {
  if (transfer.payload() == proto::Action::TIED_GRADIENT) {
    return fmt::format("the shared table's gradient from stage {}", transfer.stage());
  }
  return fmt::format("the {} of stage {}, micro-batch {}",
                     transfer.payload() == proto::Action::ACTIVATION ? "activations" : "gradient",
                     transfer.stage(), transfer.microbatch());
}

}  // namespace deeppipe
