#include "parallel/schedule/constraints.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "runtime/error.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

int ChunksOfPartition(const proto::PipelineConfig& pipeline, int ranks) {
  const int stages = pipeline.partition_size();
  if (pipeline.has_chunks() && stages != int64_t{pipeline.chunks()} * ranks) {
    throw UserError(
        "pipeline.partition has {} stages, but pipeline.chunks={} on {} ranks makes {}; change one "
        "of them, or leave pipeline.chunks unset",
        stages, pipeline.chunks(), ranks, int64_t{pipeline.chunks()} * ranks);
  }
  if (stages % ranks != 0) {
    throw UserError(
        "pipeline.partition has {} stages, which {} ranks cannot share equally; give a multiple of "
        "{} stages",
        stages, ranks, ranks);
  }
  return stages / ranks;
}

void CheckFilled(Schedule schedule, int chunks, ChainShape shape, int ranks) {
  const int units = shape.units();
  if (int64_t{chunks} * ranks <= units) return;
  std::string fix = fmt::format("use at most {} ranks in a pipeline", std::max(1, units / chunks));
  if (units < ranks) {
    fix = fmt::format("use at most {} ranks in a pipeline{}", units,
                      chunks > 1 ? ", with pipeline.chunks=1" : "");
  } else if (!AllowsChunks(schedule, 1)) {
    fix += ", or another pipeline.schedule";
  } else {
    fix = fmt::format("set pipeline.chunks to at most {}", units / ranks);
  }
  throw UserError(
      "{} ranks with pipeline.chunks={} make {} stages, but the embedding, {} layers and the "
      "vocabulary head's {} slice(s) can fill only {}; {}",
      ranks, chunks, int64_t{chunks} * ranks, shape.layers, shape.tail, units, fix);
}

// The last stages that have no layers share the head evenly.
std::vector<int> EvenSlices(const std::vector<int>& layers, int slices) {
  const auto last_with_layers = std::find_if(layers.rbegin(), layers.rend(), std::identity());
  const int stages = std::clamp(static_cast<int>(last_with_layers - layers.rbegin()), 1, slices);
  std::vector<int> shares(stages, slices / stages);
  for (int i = 0; i < slices % stages; ++i) ++shares[stages - 1 - i];
  return shares;
}

void CheckSlices(const WrittenPartition& partition, ChainShape shape) {
  const auto& [layers, slices, layers_name, slices_name] = partition;
  const int64_t sum = std::accumulate(slices.begin(), slices.end(), int64_t{0});
  if (sum != shape.tail) {
    throw UserError("{} adds up to {}, but this vocabulary gives the head {} slice(s)", slices_name,
                    sum, shape.tail);
  }
  const auto later = static_cast<std::ptrdiff_t>(slices.size()) - 1;
  if (slices.size() > layers.size() || std::count(layers.end() - later, layers.end(), 0) < later) {
    throw UserError(
        "{} spreads the head over the last {} stages, so {} must end with {} that have no layers",
        slices_name, slices.size(), layers_name, later);
  }
}

}  // namespace

std::vector<int> UnitsOf(const WrittenPartition& partition, ChainShape shape) {
  std::vector<int> units = partition.layers;
  if (units.empty()) {
    if (partition.head_slices.empty()) return units;
    throw UserError("{} needs {} too, to say where the layers go", partition.slices_name,
                    partition.layers_name);
  }
  const int64_t layers = std::accumulate(units.begin(), units.end(), int64_t{0});
  if (layers != shape.layers) {
    throw UserError(
        "{} adds up to {} layers, but the model has {}; give each stage's layers, the encoder's "
        "and then the decoder's",
        partition.layers_name, layers, shape.layers);
  }
  if (!partition.head_slices.empty()) CheckSlices(partition, shape);
  const std::vector<int> slices =
      partition.head_slices.empty() ? EvenSlices(units, shape.tail) : partition.head_slices;
  std::transform(slices.rbegin(), slices.rend(), units.rbegin(), units.rbegin(), std::plus());
  units.front() += shape.lead;
  const auto empty = std::ranges::find(units, 0);
  if (empty == units.end()) return units;
  throw UserError(
      "{} gives stage {} no layers; only the first stage, which has the embedding, and the last "
      "ones that share the vocabulary head's {} slice(s) may have none",
      partition.layers_name, empty - units.begin(), shape.tail);
}

std::vector<int> ReadPartition(const proto::PipelineConfig& pipeline, ChainShape shape) {
  return UnitsOf({{pipeline.partition().begin(), pipeline.partition().end()},
                  {pipeline.head_slices().begin(), pipeline.head_slices().end()}},
                 shape);
}

Constraints WithDefaults(Constraints constraints, ChainShape shape, int ranks) {
  constraints.chunks =
      constraints.chunks.value_or(DefaultChunks(constraints.schedule, ranks, shape.layers + 1));
  constraints.recompute = constraints.recompute.value_or(false);
  return constraints;
}

Constraints ReadConstraints(const proto::PipelineConfig& pipeline, ChainShape shape, int ranks,
                            int microbatches) {
  Constraints constraints{.schedule = ChoiceOf<Schedule>(pipeline.schedule()),
                          .units = ReadPartition(pipeline, shape)};
  if (!constraints.units.empty()) {
    constraints.chunks = ChunksOfPartition(pipeline, ranks);
  } else if (pipeline.has_chunks()) {
    constraints.chunks = pipeline.chunks();
  }
  if (pipeline.has_recompute()) constraints.recompute = pipeline.recompute();
  const int chunks = WithDefaults(constraints, shape, ranks).chunks.value_or(1);
  if (!AllowsChunks(constraints.schedule, chunks)) {
    throw UserError(
        "pipeline.schedule=zb_v has 2 stages per rank, but {} asks for {}; change that, or use "
        "zero_bubble or auto, which take any number",
        constraints.units.empty() ? "pipeline.chunks" : "pipeline.partition", chunks);
  }
  CheckFilled(constraints.schedule, chunks, shape, ranks);
  CheckPlanSize(int64_t{chunks} * ranks, microbatches,
                "train.microbatches, pipeline.chunks or the number of ranks");
  return constraints;
}

}  // namespace deeppipe
