#include "parallel/schedule/plan_file.h"

#include <algorithm>

#include "parallel/plan/lowering.h"
#include "parallel/plan/validator.h"
#include "parallel/schedule/constraints.h"
#include "parallel/schedule/partition.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

Fault FindJobFault(const proto::Plan& file, const Chain& chain, const Machines& machines,
                   int microbatches) {
  const int units = static_cast<int>(chain.units.size());
  const int ranks = machines.ranks;
  if (file.ranks_size() != ranks) {
    return fmt::format("it has {} `ranks`, but the pipeline has {}; give one for each rank",
                       file.ranks_size(), ranks);
  }
  if (file.has_microbatches() && file.microbatches() != microbatches) {
    return fmt::format(
        "it is for {} micro-batches in a pipeline, not {}; set train.microbatches={}",
        file.microbatches(), microbatches, int64_t{file.microbatches()} * machines.replicas);
  }
  if (file.has_slices() && file.slices() != chain.run_length) {
    return fmt::format("it is for windows of {} slice(s), not {}; change train.microbatch_tokens",
                       file.slices(), chain.run_length);
  }
  if (file.stages_size() < ranks || file.stages_size() > units) {
    return fmt::format(
        "it has {} `stages`; give from {}, one for each rank, to {}, one for each unit",
        file.stages_size(), ranks, units);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (std::ranges::none_of(file.ranks(rank).actions(), IsTransfer)) continue;
    return fmt::format("rank {} lists SEND or RECV; leave them out, as they are derived", rank);
  }
  for (const proto::Stage& stage : file.stages()) {
    if (stage.rank() < ranks) continue;
    return fmt::format("a stage is on rank {}, but the ranks are 0 to {}", stage.rank(), ranks - 1);
  }
  return std::nullopt;
}

Fault FindKeyFault(const proto::Plan& file, const proto::PipelineConfig& pipeline) {
  if (ChoiceOf<Schedule>(pipeline.schedule()) != kAutoSchedule &&
      pipeline.schedule() != file.schedule()) {
    return fmt::format("it gives the order, and so does pipeline.schedule={}; leave one unset",
                       pipeline.schedule());
  }
  if (pipeline.has_chunks() &&
      int64_t{pipeline.chunks()} * file.ranks_size() != file.stages_size()) {
    return fmt::format("its {} stages contradict pipeline.chunks={}; leave that key unset",
                       file.stages_size(), pipeline.chunks());
  }
  if (pipeline.has_recompute() && file.has_recompute() &&
      pipeline.recompute() != file.recompute()) {
    return "its `recompute` contradicts pipeline.recompute; leave one unset";
  }
  return std::nullopt;
}

// Empty if the file leaves them open.
std::vector<int> UnitsInFile(const proto::Plan& file, const std::string& origin, ChainShape shape) {
  const auto given = std::ranges::count(file.stages(), true, &proto::Stage::has_units);
  if (given > 0 && given < file.stages_size()) {
    throw UserError("{}: give `units` for every stage, or for none", origin);
  }
  if (given > 0 && file.stages().rbegin()->units() == 0) {
    throw UserError("{}: the last stage's `units` must count 1 for the vocabulary head", origin);
  }
  try {
    return UnitsOf({given > 0 ? LayersOf(file) : std::vector<int>(), HeadSlicesOf(file),
                    "`units` (less 1 for the head)", "`head_slices`"},
                   shape);
  } catch (const UserError& error) {
    throw UserError("{}: {}", origin, error.what());
  }
}

Fault FillLayout(const Chain& chain, const proto::PipelineConfig& pipeline, Layout& layout) {
  const std::vector<int> keyed = ReadPartition(pipeline, chain.shape());
  layout.recompute |= pipeline.recompute();
  const bool left_open = layout.units.empty();
  if (!keyed.empty() &&
      (left_open ? keyed.size() != layout.stage_ranks.size() : keyed != layout.units)) {
    return "its stages contradict pipeline.partition; leave that key unset";
  }
  if (left_open) {
    layout.units =
        keyed.empty() ? Partition(UnitSeconds(chain, layout.recompute), layout.stage_ranks) : keyed;
  }
  return std::nullopt;
}

}  // namespace

proto::Plan ReadPlanFile(const Chain& chain, const Machines& machines,
                         const proto::PipelineConfig& pipeline, int microbatches) {
  proto::Plan file;
  MergeTextFile(pipeline.plan(), file);
  return CompletePlan(file, "pipeline.plan=" + pipeline.plan(), chain, machines, pipeline,
                      microbatches);
}

proto::Plan CompletePlan(const proto::Plan& file, const std::string& origin, const Chain& chain,
                         const Machines& machines, const proto::PipelineConfig& pipeline,
                         int microbatches) {
  const auto refuse = [&](const Fault& fault) {
    if (fault) throw UserError("{}: {}", origin, *fault);
  };
  const int units = static_cast<int>(chain.units.size());
  refuse(FindJobFault(file, chain, machines, microbatches));
  refuse(FindKeyFault(file, pipeline));
  CheckPlanSize(file.stages_size(), microbatches, "train.microbatches or the plan's stages");
  Layout layout = LayoutOf(file);
  layout.units = UnitsInFile(file, origin, chain.shape());
  refuse(FillLayout(chain, pipeline, layout));
  refuse(FindLayoutFault(layout, units, machines.ranks));
  const Pipeline stages = MakePipeline(chain, machines, layout, microbatches);
  const Order order = OrderOf(file);
  refuse(FindOrderFault(stages, order));
  return Lower(stages, order, file.has_schedule() ? file.schedule() : "hand-written");
}

std::string PlanFileText(const proto::Plan& plan) {
  proto::Plan header;
  header.set_format_version(plan.format_version());
  header.set_schedule(plan.schedule());
  header.set_microbatches(plan.microbatches());
  header.set_recompute(plan.recompute());
  if (plan.slices() > 1) header.set_slices(plan.slices());
  std::string text =
      fmt::format("{} Transfers and slots are derived when it is read.\n", kPlanFileMark);
  text += ToText(header);
  const bool splits_head = HeadSlicesOf(plan).size() > 1;
  for (const proto::Stage& stage : plan.stages()) {
    std::string held = stage.has_units() ? fmt::format("units: {} ", stage.units()) : "";
    if (splits_head && stage.has_head_slices()) {
      held += fmt::format("head_slices: {} ", stage.head_slices());
    }
    text += fmt::format("stages {{ {}rank: {} }}\n", held, stage.rank());
  }
  for (const std::vector<Task>& tasks : OrderOf(plan)) {
    text += "ranks {\n";
    for (const Task& task : tasks) {
      text += fmt::format("  actions {{ kind: {} stage: {} microbatch: {} }}\n",
                          proto::Action::Kind_Name(task.kind), task.stage, task.microbatch);
    }
    text += "}\n";
  }
  return text;
}

}  // namespace deeppipe
