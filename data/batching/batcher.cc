#include "data/batching/batcher.h"

#include <algorithm>

#include "data/batching/document_batcher.h"
#include "data/batching/mixture_batcher.h"
#include "data/batching/pair_batcher.h"
#include "runtime/error.h"

namespace deeppipe {

std::unique_ptr<Batcher> MakeBatcher(const Examples& examples, BatchShape shape, uint64_t seed,
                                     const DataCursor& cursor) {
  if (const auto* mixture = dynamic_cast<const Mixture*>(&examples)) {
    return std::make_unique<MixtureBatcher>(*mixture, shape, seed, cursor);
  }
  const auto* windows = dynamic_cast<const Windows*>(&examples);
  if (windows != nullptr && !windows->has_prompts()) {
    return std::make_unique<DocumentBatcher>(*windows, shape, seed, cursor);
  }
  return std::make_unique<PairBatcher>(examples, shape, seed, cursor);
}

std::vector<Microbatch> ReserveStep(const Examples& examples, BatchShape shape) {
  std::vector<Microbatch> step(std::min<int64_t>(shape.microbatches, examples.size()));
  const int64_t most_pairs = std::min<int64_t>(shape.tokens, examples.size());
  for (Microbatch& microbatch : step) {
    microbatch.tokens.source.reserve(shape.tokens);
    microbatch.tokens.target.reserve(shape.tokens);
    microbatch.lengths.reserve(most_pairs);
  }
  return step;
}

void Gather(const Examples& examples, const Bin& bin, Microbatch& microbatch) {
  microbatch.tokens.Clear();
  microbatch.lengths.clear();
  for (const SizedPair& pair : bin.pairs) {
    examples.AppendTo(pair.index, microbatch.tokens);
    microbatch.lengths.push_back(pair.lengths);
  }
  if (std::ssize(microbatch.tokens.source) != bin.used.source ||
      std::ssize(microbatch.tokens.target) != bin.used.target) {
    throw UserError("the corpus changed while it was being read; copy it again");
  }
}

OrderedBatcher::OrderedBatcher(const Examples& examples, BatchShape shape)
    : examples_(&examples), packer_(examples, shape.tokens), step_(ReserveStep(examples, shape)) {}

std::span<const Microbatch> OrderedBatcher::Next() {
  size_t count = 0;
  for (; count < step_.size() && !packer_.done(); ++count) {
    Gather(*examples_, packer_.Next(/*look_ahead=*/false), step_[count]);
  }
  return std::span(step_).first(count);
}

}  // namespace deeppipe
