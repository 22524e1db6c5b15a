#include "train/report/layout_summary.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/messages.h"
#include "model/description.h"
#include "parallel/planner.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

std::string FromTo(Range range) {
  return range.count == 1 ? std::to_string(range.first)
                          : fmt::format("{}-{}", range.first, range.end() - 1);
}

// "0-249 + head", with layers counted through both stacks.
std::string DescribeStage(const ModelSpec& spec, Range units) {
  const Range layers = spec.layer_units().PartIn(units);
  const Range slices = spec.slice_units().PartIn(units);
  if (slices.count == 0) return layers.count == 0 ? "the embedding" : "layers " + FromTo(layers);
  const std::string head = slices.count == spec.slices() ? "head" : "head slices " + FromTo(slices);
  return layers.count == 0 ? head : "layers " + FromTo(layers) + " + " + head;
}

void PrintModel(const World& world, const ModelSpec& spec, const std::string& norm) {
  Say(world, "model     {}+{} layers, {}/{}/{}, {}{}, {} pieces, {} parameters, {}",
      spec.depth.encoder, spec.depth.decoder, spec.hidden, spec.ffn, spec.heads,
      spec.block.rotary ? "llama, " : "", norm, spec.vocabulary, CountParameters(spec),
      spec.PrecisionWord());
  for (const Stack stack : kStacks) {
    if (spec.depth.of(stack) == 0) continue;
    Say(world, "{}   alpha {:.4f}, beta {:.5f}", NameOf(stack), spec.scheme(stack).alpha,
        spec.scheme(stack).beta);
  }
}

}  // namespace

void PrintLayout(Engine& engine, const proto::Config& config) {
  World& world = engine.rank().world;
  const RankPlace& place = engine.rank().place;
  const proto::Plan& plan = engine.job().plan;
  const TensorTable& table = engine.stages().weights().table();

  std::vector<double> counts(world.size());
  counts[world.rank()] = static_cast<double>(table.parameter_count());
  world.Merge(counts, "the parameters to be counted");
  PrintModel(world, engine.spec(), config.model().norm());

  const proto::TrainConfig& train = config.train();
  Say(world, "layout    {}, {} stage(s) on {} rank(s){}{}, {} micro-batches of {} tokens",
      plan.schedule(), plan.stages_size(), place.ranks,
      place.replica.count > 1 ? fmt::format(" x {} replicas", place.replica.count) : "",
      plan.recompute() ? ", recomputing" : "", train.microbatches(), train.microbatch_tokens());
  const std::vector<RankMemory> memory = PlannedMemory(engine.job().chain, plan);
  const std::vector<Range> units = UnitsOfStages(plan);
  for (int position = 0; position < world.size(); ++position) {
    const int rank = place.world_ranks[position];
    std::vector<std::string> stages;
    for (int stage = 0; stage < plan.stages_size(); ++stage) {
      if (plan.stages(stage).rank() != position % place.ranks) continue;
      stages.push_back(DescribeStage(engine.spec(), units[stage]));
    }
    Say(world, "rank {:<4} {}, {}: {:.0f} parameters, {} of memory, {}", rank, world.host(rank),
        engine.device().descriptions[rank], counts[rank],
        FormatBytes(memory[position % place.ranks].total()), fmt::join(stages, ", "));
  }
}

}  // namespace deeppipe
