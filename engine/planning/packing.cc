#include "engine/planning/packing.h"

#include <algorithm>
#include <vector>

#include "data/batching/batcher.h"
#include "engine/input.h"
#include "model/config.h"
#include "model/description.h"

namespace deeppipe {
namespace {

using Microbatches = std::vector<std::vector<ExampleLengths>>;

Microbatches PackSome(const proto::Config& config, const Corpus& corpus) {
  constexpr int kEnoughTokens = 1 << 16;
  constexpr int kEnoughMicrobatches = 16;
  const proto::TrainConfig& train = config.train();
  const auto [capacity, in_step] = BatchShapeOf(train);
  if (const int length = train.sequence_tokens(); AssumesLength(config, corpus)) {
    const ExampleLengths one = {corpus.info.parallel() ? length : 0, length};
    return {std::vector(capacity / length, one)};
  }
  const int count = std::min(std::max(kEnoughTokens / capacity, kEnoughMicrobatches), in_step);
  const auto batcher = MakeBatcher(*corpus.train, {capacity, count}, train.seed(), {});
  Microbatches packed;
  for (const Microbatch& microbatch : batcher->Next()) packed.push_back(microbatch.lengths);
  // A small corpus leaves some of a step's micro-batches empty.
  packed.resize(count);
  return packed;
}

}  // namespace

Packing MeasurePacking(const proto::Config& config, const Corpus& corpus) {
  const ModelSpec spec = SpecOf(config);
  const ModelDescription model(spec);
  const Microbatches packed = PackSome(config, corpus);
  const double share = 1 / static_cast<double>(packed.size()) / spec.window_slices;
  Packing packing;
  double source_tokens = 0;
  double source_squares = 0;
  double target_squares = 0;
  for (const std::vector<ExampleLengths>& microbatch : packed) {
    for (const auto [source, target] : microbatch) {
      packing.examples += share;
      packing.target_tokens += share * target;
      packing.flops += share * model.TrainingFlops(source, target);
      source_tokens += share * source;
      source_squares += share * source * source;
      target_squares += share * target * target;
    }
  }
  proto::Sequences& sequences = packing.sequences;
  sequences.set_source_length(source_tokens > 0 ? source_squares / source_tokens : 0);
  sequences.set_target_length(target_squares / packing.target_tokens);
  sequences.set_source_fill(std::min(1.0, source_tokens / spec.capacity));
  sequences.set_target_fill(std::clamp(packing.target_tokens / spec.capacity, 1e-6, 1.0));
  return packing;
}

}  // namespace deeppipe
