#include "parallel/schedule/memory.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>
#include <string>

#include "parallel/plan/lowering.h"
#include "parallel/plan/shards.h"
#include "parallel/planner.h"
#include "parallel/schedule/partition.h"
#include "parallel/schedule/schedules.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

// One micro-batch at a time, so few already use every slot that more would.
int MicrobatchesToFillSlots(const Chain& chain) {
  return (kSendSlots + chain.run_length - 1) / chain.run_length * chain.run_length;
}

// Beside the part that it owns, a rank with a use needs the whole parameter, and a gradient for
// each use. An owner needs room for its part of other ranks' gradients.
int64_t TiedBytes(const Chain& chain, const TiedShare& share) {
  const bool has_copy = share.uses > 0 && share.owned_bytes < share.whole_bytes;
  const int64_t gradients = share.uses * share.whole_bytes + share.other_uses * share.owned_bytes;
  const int64_t copy = std::llround(chain.weight_share * static_cast<double>(share.whole_bytes));
  return (has_copy ? copy : 0) + (chain.training ? gradients : 0);
}

std::vector<double> Shares(std::vector<double> amounts) {
  const double sum = std::accumulate(amounts.begin(), amounts.end(), 0.0);
  for (double& amount : amounts) amount = sum > 0 ? amount / sum : 0;
  return amounts;
}

std::vector<double> UnitBytes(const Chain& chain, bool recompute) {
  int64_t whole = 0;
  for (const Unit& unit : chain.units) whole += unit.tied_bytes;
  const auto uses = static_cast<int>(std::ranges::count(chain.units, true, &Unit::uses_tied));
  std::vector<double> bytes;
  bytes.reserve(chain.units.size());
  for (const Unit& unit : chain.units) {
    const int64_t kept = recompute ? unit.recompute_activation_bytes : unit.activation_bytes;
    const int64_t tied = TiedBytes(chain, {unit.uses_tied ? 1 : 0, uses, unit.tied_bytes, whole});
    bytes.push_back(static_cast<double>(unit.state_bytes + unit.overhead_bytes + unit.run_bytes +
                                        chain.run_length * kept + tied));
  }
  return bytes;
}

// A forward-only plan has its send slots, and a few for messages that have arrived.
void AddValidationSlots(const Chain& chain, const Pipeline& pipeline,
                        std::vector<RankMemory>& memory) {
  constexpr int kInputSlots = 3;
  std::vector<int64_t> sent(pipeline.ranks);
  std::vector<int64_t> taken(pipeline.ranks);
  for (int stage = 0; stage + 1 < pipeline.stage_count(); ++stage) {
    const StageCost& from = pipeline.stages[stage];
    const int to = pipeline.stages[stage + 1].rank;
    taken[to] = std::max(taken[to], from.boundary_bytes);
    if (to != from.rank) sent[from.rank] = std::max(sent[from.rank], from.boundary_bytes);
  }
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    const auto bytes = static_cast<double>(kSendSlots * sent[rank] + kInputSlots * taken[rank]);
    memory[rank].messages += std::llround(chain.evaluation_scale * bytes);
  }
}

// The fullest replica has more than an even share. Each also has an inbox for the others'
// gradients.
void AddShards(const Sharding& sharding, const Pipeline& pipeline,
               std::vector<RankMemory>& memory) {
  const int replicas = pipeline.replicas;
  if (replicas == 1) return;
  const ReplicaRings rings(replicas);
  std::vector<int64_t> inboxes(pipeline.ranks);
  for (const StageCost& stage : pipeline.stages) {
    const int64_t even = stage.parameter_bytes / replicas;
    memory[stage.rank].state +=
        std::llround(sharding.owner_copies * static_cast<double>(stage.shard_bytes - even));
    for (const bool across : {false, true}) {
      const int64_t piece = std::min(RingBytes(stage, replicas, across), rings.PieceBytes());
      inboxes[stage.rank] = std::max(inboxes[stage.rank], (rings.Size(across) - 1) * piece);
    }
  }
  for (int rank = 0; rank < pipeline.ranks; ++rank) memory[rank].state += inboxes[rank];
}

// There is a graph for each stage, kind of pass and set of slots.
int64_t GraphBytes(const Pipeline& pipeline, const proto::RankPlan& rank) {
  std::set<std::array<int, 4>> graphs;
  int64_t bytes = 0;
  for (const proto::Action& action : rank.actions()) {
    if (IsTransfer(action) || pipeline.stages[action.stage()].graph_bytes == 0) continue;
    const std::array<int, 4> key = {action.stage(), action.kind(), action.activation_slot(),
                                    action.gradient_slot()};
    if (!graphs.insert(key).second) continue;
    const int passes = action.kind() != proto::Action::BW ? 1 : pipeline.recompute ? 3 : 2;
    bytes += passes * pipeline.stages[action.stage()].graph_bytes;
  }
  return bytes;
}

proto::Plan SerialPlan(const Chain& chain, const Machines& machines, const Layout& layout,
                       int microbatches) {
  const Pipeline pipeline = MakePipeline(chain, machines, layout, microbatches);
  return Lower(pipeline, SerialOrder(pipeline), "auto");
}

int64_t PeakBytes(const Chain& chain, const proto::Plan& plan) {
  return std::ranges::max(PlannedMemory(chain, plan), {}, &RankMemory::total).total();
}

// The rank that is furthest over its limit, if any is.
std::optional<int> OverfullRank(const Machines& machines, const std::vector<RankMemory>& memory) {
  std::optional<int> worst;
  int64_t excess = 0;
  for (int rank = 0; rank < std::ssize(machines.memory_bytes); ++rank) {
    if (memory[rank].total() - machines.memory_bytes[rank] <= excess) continue;
    excess = memory[rank].total() - machines.memory_bytes[rank];
    worst = rank;
  }
  return worst;
}

int64_t LeastBytes(const Chain& chain, int ranks, int replicas) {
  return PeakBytes(chain, FrugalPlan(chain, {.ranks = ranks, .replicas = replicas}, {},
                                     MicrobatchesToFillSlots(chain)));
}

std::optional<int> LeastRanks(const Chain& chain, const Machines& machines, int64_t limit) {
  int too_few = machines.ranks;
  constexpr int kMaxRanks = 4096;
  // Each try cuts the whole chain again, and a refusal should be quick.
  constexpr size_t kMaxUnits = 20'001;
  if (chain.units.size() > kMaxUnits) return std::nullopt;
  int enough = std::min(static_cast<int>(chain.units.size()), kMaxRanks);
  if (enough <= too_few || LeastBytes(chain, enough, machines.replicas) > limit)
    return std::nullopt;
  while (enough - too_few > 1) {
    const int middle = (too_few + enough) / 2;
    (LeastBytes(chain, middle, machines.replicas) <= limit ? enough : too_few) = middle;
  }
  return enough;
}

std::string Remedy(const Chain& chain, const Machines& machines) {
  const int64_t limit = std::ranges::min(machines.memory_bytes);
  const int64_t least = LeastBytes(chain, machines.ranks, machines.replicas);
  if (least <= limit) {
    return fmt::format(
        "Leave the pipeline keys unset: pipeline.schedule=auto then fits, since with recomputation "
        "and one micro-batch in flight the least that would fit is {} a rank",
        FormatBytes(least));
  }
  const std::optional<int> ranks = LeastRanks(chain, machines, limit);
  return fmt::format(
      "With the pipeline keys unset, the least that would fit is {} a rank "
      "(runtime.memory_gib={:g}){}. Otherwise lower train.microbatch_tokens, or the model's size",
      FormatBytes(least), std::ceil(static_cast<double>(least) / 0x1p30 * 1000) / 1000,
      ranks ? fmt::format(", or {} ranks with this much each", *ranks) : "");
}

}  // namespace

std::vector<RankMemory> FixedMemory(const Chain& chain, const Layout& layout, int replicas) {
  const int ranks = std::ranges::max(layout.stage_ranks) + 1;
  const Pipeline pipeline = MakePipeline(chain, {.ranks = ranks, .replicas = replicas}, layout, 1);
  std::vector<RankMemory> memory;
  for (const TiedShare& share : TiedShares(pipeline)) {
    memory.push_back({.state = TiedBytes(chain, share), .overhead = chain.rank_overhead_bytes});
  }
  AddValidationSlots(chain, pipeline, memory);
  AddShards(chain.sharding, pipeline, memory);
  std::vector<bool> has_tail(ranks);
  for (const StageCost& stage : pipeline.stages) {
    RankMemory& own = memory[stage.rank];
    own.state += stage.state_bytes;
    own.activations += stage.run_bytes;
    own.overhead += stage.overhead_bytes;
    if (chain.evaluation_scale > 0) own.graphs += stage.graph_bytes;
    if (stage.tail_units == 0 || has_tail[stage.rank]) continue;
    own.overhead += chain.tail_overhead_bytes;
    has_tail[stage.rank] = true;
  }
  return memory;
}

std::vector<RankMemory> PlannedMemory(const Chain& chain, const proto::Plan& plan) {
  std::vector<RankMemory> ranks = FixedMemory(chain, LayoutOf(plan), plan.replicas());
  const Pipeline pipeline = MakePipeline(chain, {.ranks = plan.ranks_size()}, LayoutOf(plan), 1);
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const proto::RankPlan& own = plan.ranks(rank);
    ranks[rank].graphs += GraphBytes(pipeline, own);
    std::vector<bool> is_message(own.slot_bytes_size());
    for (const proto::Action& action : own.actions()) {
      if (action.input_slot() >= 0) is_message[action.input_slot()] = true;
      if (action.output_slot() >= 0) is_message[action.output_slot()] = true;
    }
    for (int slot = 0; slot < own.slot_bytes_size(); ++slot) {
      (is_message[slot] ? ranks[rank].messages : ranks[rank].activations) += own.slot_bytes(slot);
    }
  }
  return ranks;
}

bool Fits(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  return !OverfullRank(machines, PlannedMemory(chain, plan));
}

Layout BalancedLayout(const Chain& chain, const Constraints& constraints, int ranks,
                      Placement placement, double memory_share) {
  Layout layout{.units = constraints.units,
                .stage_ranks = Place(placement, ranks, constraints.chunks.value_or(1)),
                .recompute = constraints.recompute.value_or(false)};
  if (!layout.units.empty()) return layout;
  std::vector<double> costs = Shares(UnitSeconds(chain, layout.recompute));
  const std::vector<double> bytes = Shares(UnitBytes(chain, layout.recompute));
  for (size_t unit = 0; unit < costs.size(); ++unit) {
    costs[unit] = std::lerp(costs[unit], bytes[unit], memory_share);
  }
  layout.units = Partition(costs, layout.stage_ranks);
  return layout;
}

proto::Plan FrugalPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                       int microbatches) {
  Layout best;
  int64_t best_bytes = 0;
  for (const bool recompute : {false, true}) {
    for (const double memory_share : {0.0, 1.0}) {
      Constraints tried = constraints;
      tried.recompute = constraints.recompute.value_or(recompute);
      Layout layout =
          BalancedLayout(chain, tried, machines.ranks, Placement::kLooped, memory_share);
      const int64_t bytes =
          PeakBytes(chain, SerialPlan(chain, machines, layout, MicrobatchesToFillSlots(chain)));
      if (!best.units.empty() && bytes >= best_bytes) continue;
      best = std::move(layout);
      best_bytes = bytes;
    }
  }
  return SerialPlan(chain, machines, best, microbatches);
}

void CheckFits(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const std::vector<RankMemory> memory = PlannedMemory(chain, plan);
  const std::optional<int> rank = OverfullRank(machines, memory);
  if (!rank) return;
  throw OutOfMemory(
      "the model does not fit in memory: rank {} needs {}, of which {} is weights and "
      "optimizer state and {} is activations, but may use {}. {}",
      *rank, FormatBytes(memory[*rank].total()), FormatBytes(memory[*rank].state),
      FormatBytes(memory[*rank].activations), FormatBytes(machines.memory_bytes[*rank]),
      plan.forward_only() ? "Use more ranks, or lower train.microbatch_tokens"
                          : Remedy(chain, machines));
}

}  // namespace deeppipe
