#include "parallel/schedule/constraints.h"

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

void CheckFilled(Schedule schedule, int chunks, int units, int ranks) {
  if (int64_t{chunks} * ranks <= units) return;
  std::string fix = fmt::format("use at most {} ranks", std::max(1, units / chunks));
  if (units < ranks) {
    fix =
        fmt::format("use at most {} ranks{}", units, chunks > 1 ? ", with pipeline.chunks=1" : "");
  } else if (!AllowsChunks(schedule, 1)) {
    fix += ", or another pipeline.schedule";
  } else {
    fix = fmt::format("set pipeline.chunks to at most {}", units / ranks);
  }
  throw UserError(
      "{} ranks with pipeline.chunks={} make {} stages, but {} layers and the vocabulary head can "
      "fill only {}; {}, or add layers",
      ranks, chunks, int64_t{chunks} * ranks, units - 1, units, fix);
}

}  // namespace

std::vector<int> ReadPartition(const proto::PipelineConfig& pipeline, int units) {
  std::vector<int> stages(pipeline.partition().begin(), pipeline.partition().end());
  if (stages.empty()) return stages;
  const int64_t layers = std::accumulate(stages.begin(), stages.end(), int64_t{0});
  if (layers != units - 1) {
    throw UserError(
        "pipeline.partition adds up to {} layers, but the model has {}; give each stage's layers, "
        "the encoder's and then the decoder's",
        layers, units - 1);
  }
  ++stages.back();
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    if (stages[stage] > 0) continue;
    throw UserError(
        "pipeline.partition gives stage {} no layers; only the last stage, which has the "
        "vocabulary head, may have none",
        stage);
  }
  return stages;
}

Constraints ReadConstraints(const proto::PipelineConfig& pipeline, int units, int ranks,
                            int microbatches) {
  Constraints constraints{.schedule = ChoiceOf<Schedule>(pipeline.schedule()),
                          .units = ReadPartition(pipeline, units)};
  const bool named = constraints.schedule != kAutoSchedule;
  if (!constraints.units.empty()) {
    constraints.chunks = ChunksOfPartition(pipeline, ranks);
  } else if (pipeline.has_chunks()) {
    constraints.chunks = pipeline.chunks();
  } else if (named) {
    constraints.chunks = DefaultChunks(constraints.schedule, ranks, units);
  }
  if (named || pipeline.has_recompute()) constraints.recompute = pipeline.recompute();
  const int chunks = constraints.chunks.value_or(1);
  if (!AllowsChunks(constraints.schedule, chunks)) {
    throw UserError(
        "pipeline.schedule=zb_v has 2 stages per rank, but {} asks for {}; change that, or use "
        "zero_bubble or auto, which take any number",
        constraints.units.empty() ? "pipeline.chunks" : "pipeline.partition", chunks);
  }
  CheckFilled(constraints.schedule, chunks, units, ranks);
  CheckPlanSize(int64_t{chunks} * ranks, microbatches,
                "train.microbatches, pipeline.chunks or the number of ranks");
  return constraints;
}

}  // namespace deeppipe
