#include "parallel/plan/pipeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

#include "parallel/plan/shards.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

StageCost SumUnits(const Chain& chain, int first, int count, bool recompute) {
  const ChainShape shape = chain.shape();
  const int end = first + count;
  const auto within = [&](int from, int to) {
    return std::max(0, std::min(end, to) - std::max(first, from));
  };
  StageCost stage{.units = count,
                  .layers = within(shape.lead, shape.lead + shape.layers),
                  .tail_units = within(shape.lead + shape.layers, shape.units()),
                  .activation_bytes = chain.slot_overhead_bytes + chain.units[first].entry_bytes};
  for (int index = first; index < end; ++index) {
    const Unit& unit = chain.UnitIn(index, end == shape.units());
    stage.tied_uses += unit.uses_tied ? 1 : 0;
    stage.tied_bytes += unit.tied_bytes;
    stage.optimizer += unit.optimizer_seconds;
    stage.state_bytes += unit.state_bytes;
    stage.overhead_bytes += unit.overhead_bytes;
    stage.graph_bytes += unit.graph_bytes;
    stage.parameter_bytes += unit.parameter_bytes;
    stage.run_bytes += unit.run_bytes;
    stage.forward += unit.forward_seconds;
    stage.forward_growth += unit.forward_growth;
    stage.backward_growth += unit.backward_growth + (recompute ? unit.forward_growth : 0);
    stage.input_gradient += unit.input_gradient_seconds + unit.split_seconds;
    stage.weight_gradient += unit.weight_gradient_seconds;
    stage.backward += unit.input_gradient_seconds + unit.weight_gradient_seconds +
                      (recompute ? unit.recompute_seconds : 0);
    stage.activation_bytes += recompute ? unit.recompute_activation_bytes : unit.activation_bytes;
    stage.gradient_bytes += recompute ? 0 : unit.gradient_bytes;
  }
  return stage;
}

// Of the parameters from `first` on.
int64_t ShardBytes(const Sharding& sharding, int replicas, int64_t first, int64_t bytes) {
  if (sharding.cuts.empty()) return (bytes + replicas - 1) / replicas;
  return LargestShard({std::ranges::lower_bound(sharding.cuts, first),
                       std::ranges::upper_bound(sharding.cuts, first + bytes)},
                      replicas);
}

}  // namespace

void CheckPlanSize(int64_t stages, int64_t microbatches, const std::string& keys) {
  if (stages <= kMaxStageMicrobatches && stages * microbatches <= kMaxStageMicrobatches) return;
  throw UserError(
      "{} stages with {} micro-batches are too many to plan: their product may be at most {}. "
      "Lower {}",
      stages, microbatches, kMaxStageMicrobatches, keys);
}

int64_t RingBytes(const StageCost& stage, int replicas, bool across) {
  return std::min(stage.parameter_bytes, ReplicaRings(replicas).Shards(across) * stage.shard_bytes);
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
  Pipeline pipeline{.ranks = machines.ranks,
                    .microbatches = microbatches,
                    .recompute = layout.recompute,
                    .replicas = machines.replicas,
                    .run_length = chain.run_length,
                    .weight_share = chain.weight_share,
                    .replicas_together = machines.replicas_together};
  int first = 0;
  int64_t parameters_before = 0;
  std::map<int, int64_t> held;  // By rank.
  for (size_t index = 0; index < layout.units.size(); ++index) {
    StageCost stage = SumUnits(chain, first, layout.units[index], layout.recompute);
    const auto units = std::span(chain.units).subspan(first, stage.units);
    first += stage.units;
    stage.rank = layout.stage_ranks[index];
    if (!held.empty() && std::ranges::find(units, 0, &Unit::settled_bytes) != units.end())
      held.clear();
    if (units.back().settled_bytes > 0) held[stage.rank] = units.back().settled_bytes;
    stage.shard_bytes =
        ShardBytes(chain.sharding, machines.replicas, parameters_before, stage.parameter_bytes);
    for (const bool across : {false, true}) {
      const int peers = ReplicaRings(machines.replicas).Size(across) - 1;
      const int64_t bytes = RingBytes(stage, machines.replicas, across);
      stage.exchange += peers * machines.InRing(across).Seconds(bytes);
      stage.closing_exchange += peers * machines.InRing(across).Seconds(bytes, /*closing=*/true);
    }
    parameters_before += stage.parameter_bytes;
    if (index + 1 < layout.units.size()) {
      const int next = layout.stage_ranks[index + 1];
      stage.boundary_bytes = units.back().boundary_bytes;
      stage.gradient_only_bytes = units.back().gradient_only_bytes;
      stage.held_bytes = held.contains(next) ? held.at(next) : 0;
      if (next != stage.rank) {
        const Link& link = machines.Between(stage.rank, next);
        stage.link_forward =
            link.Seconds(stage.boundary_bytes - stage.gradient_only_bytes - stage.held_bytes);
        stage.link_back = link.Seconds(stage.boundary_bytes);
      }
    }
    const int64_t inward = index == 0 ? 0 : pipeline.stages.back().boundary_bytes;
    const double copies =
        chain.copy_seconds_per_byte * static_cast<double>(inward + stage.boundary_bytes);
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
                    .forward_only = plan.forward_only(),
                    .replicas = plan.replicas(),
                    .run_length = plan.slices()};
  for (const proto::Stage& stage : plan.stages()) {
    pipeline.stages.push_back({.rank = stage.rank(),
                               .units = stage.chain_units(),
                               .tied_uses = stage.tied_uses(),
                               .activation_bytes = stage.activation_bytes(),
                               .gradient_bytes = stage.gradient_bytes(),
                               .boundary_bytes = stage.boundary_bytes(),
                               .gradient_only_bytes = stage.gradient_only_bytes(),
                               .held_bytes = stage.held_bytes(),
                               .tied_bytes = stage.tied_bytes()});
  }
  return pipeline;
}

std::vector<TiedShare> TiedShares(const Pipeline& pipeline) {
  std::vector<TiedShare> shares(pipeline.ranks);
  int uses = 0;
  int64_t bytes = 0;
  for (const StageCost& stage : pipeline.stages) {
    shares[stage.rank].uses += stage.tied_uses;
    shares[stage.rank].owned_bytes += stage.tied_bytes;
    uses += stage.tied_uses;
    bytes += stage.tied_bytes;
  }
  for (TiedShare& share : shares) {
    share.other_uses = uses - share.uses;
    share.whole_bytes = bytes;
  }
  return shares;
}

Layout LayoutOf(const proto::Plan& plan) {
  Layout layout{.recompute = plan.recompute()};
  for (const proto::Stage& stage : plan.stages()) {
    layout.units.push_back(stage.chain_units());
    layout.stage_ranks.push_back(stage.rank());
  }
  return layout;
}

std::vector<int> LayersOf(const proto::Plan& plan) {
  std::vector<int> layers;
  for (const proto::Stage& stage : plan.stages()) layers.push_back(stage.units());
  --layers.back();
  return layers;
}

std::vector<int> HeadSlicesOf(const proto::Plan& plan) {
  std::vector<int> slices;
  for (const proto::Stage& stage : plan.stages()) {
    if (stage.has_head_slices() || !slices.empty()) slices.push_back(stage.head_slices());
  }
  return slices;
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

std::string LabelOf(int microbatch, int run_length) {
  return run_length == 1 ? std::to_string(microbatch)
                         : fmt::format("{}.{}", microbatch / run_length, microbatch % run_length);
}

std::string Describe(const Task& task) {
  return fmt::format("{} of stage {}, micro-batch {}", proto::Action::Kind_Name(task.kind),
                     task.stage, task.microbatch);
}

std::string DescribePayload(const proto::Action& transfer) {
  const auto of_stage = [&](std::string_view what) {
    return fmt::format("{} stage {}", what, transfer.stage());
  };
  switch (transfer.payload()) {
    case proto::Action::TIED_GRADIENT:
      return of_stage("a gradient of the shared table's rows in");
    case proto::Action::TIED_WEIGHTS:
      return of_stage("the shared table's new rows from");
    case proto::Action::REPLICA_GRADIENT:
      return of_stage("a replica's gradients of");
    case proto::Action::REPLICA_WEIGHTS:
      return of_stage("a replica's new weights of");
    case proto::Action::ACTIVATION:
    case proto::Action::GRADIENT:
      break;
  }
  return fmt::format("the {} of stage {}, micro-batch {}",
                     transfer.payload() == proto::Action::ACTIVATION ? "activations" : "gradient",
                     transfer.stage(), transfer.microbatch());
}

std::string DescribeAction(int rank, const proto::Action& action) {
  if (!IsTransfer(action)) return fmt::format("{} on rank {}", Describe(TaskOf(action)), rank);
  return fmt::format("rank {}'s {} of {}", rank, proto::Action::Kind_Name(action.kind()),
                     DescribePayload(action));
}

}  // namespace deeppipe
