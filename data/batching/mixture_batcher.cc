#include "data/batching/mixture_batcher.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <tuple>

#include "data/documents/windows.h"

namespace deeppipe {
namespace {

int DrawTokens(const Mixture& mixture, int capacity) {
  const auto* windows = dynamic_cast<const Windows*>(mixture.parts().front().examples);
  return windows != nullptr && capacity % windows->length() == 0 ? windows->length() : capacity;
}

}  // namespace

MixtureBatcher::MixtureBatcher(const Mixture& mixture, BatchShape shape, uint64_t seed,
                               const DataCursor& cursor)
    : shape_(shape),
      draw_tokens_(DrawTokens(mixture, shape.tokens)),
      tokens_by_part_(mixture.parts().size()),
      step_(shape.microbatches) {
  for (const Mixture::Part& part : mixture.parts()) {
    const DataCursor own = cursor.parts.empty() ? DataCursor() : cursor.parts[sources_.size()];
    sources_.push_back(
        {&part, MakeBatcher(*part.examples, {draw_tokens_, 1}, seed, own), own.owed});
  }
}

void MixtureBatcher::Draw(Microbatch& microbatch) {
  const auto chosen = std::ranges::max_element(sources_, {}, [](const Source& source) {
    return std::tuple(source.part->share > 0, source.owed, source.part->share,
                      source.part->fingerprint);
  });
  const Microbatch& drawn = chosen->batcher->Next().front();
  microbatch.tokens.Append(drawn.tokens);
  microbatch.lengths.insert(microbatch.lengths.end(), drawn.lengths.begin(), drawn.lengths.end());
  const int64_t tokens = drawn.tokens.scored();
  tokens_by_part_[chosen - sources_.begin()] += tokens;
  for (Source& source : sources_) source.owed += source.part->share * static_cast<double>(tokens);
  chosen->owed -= static_cast<double>(tokens);
}

std::span<const Microbatch> MixtureBatcher::Next() {
  std::ranges::fill(tokens_by_part_, 0);
  for (Microbatch& microbatch : step_) {
    microbatch.tokens.Clear();
    microbatch.lengths.clear();
    for (int draw = 0; draw < shape_.tokens / draw_tokens_; ++draw) Draw(microbatch);
  }
  return step_;
}

DataCursor MixtureBatcher::cursor() const {
  DataCursor cursor = {.epoch = static_cast<int64_t>(epochs_done())};
  for (const Source& source : sources_) {
    cursor.parts.emplace_back(source.batcher->cursor()).owed = source.owed;
  }
  return cursor;
}

double MixtureBatcher::epochs_done() const {
  double least = std::numeric_limits<double>::max();
  for (const Source& source : sources_) {
    if (source.part->share > 0) least = std::min(least, source.batcher->epochs_done());
  }
  return least;
}

int64_t MixtureBatcher::skipped() const {
  int64_t skipped = 0;
  for (const Source& source : sources_) skipped += source.batcher->skipped();
  return skipped;
}

int64_t MixtureBatcher::StepsUntil(int64_t /*epochs*/) const {
  throw std::logic_error("a mixture has no epochs");
}

// Prompts and gaps take room too, so a trial finds how many draws an epoch of each corpus takes.
std::vector<double> MixtureBatcher::EpochsAfter(int64_t steps) const {
  constexpr int kTrialDraws = 256;
  double draws_per_token = 0;
  for (const Source& source : sources_) {
    const auto trial = MakeBatcher(*source.part->examples, {draw_tokens_, 1}, /*seed=*/0, {});
    for (int draw = 0; draw < kTrialDraws; ++draw) trial->Next();
    draws_per_token +=
        source.part->share * kTrialDraws / trial->epochs_done() / source.part->tokens;
  }
  const double draws =
      static_cast<double>(steps) * shape_.microbatches * shape_.tokens / draw_tokens_;
  std::vector<double> epochs;
  epochs.reserve(sources_.size());
  for (const Source& source : sources_) {
    epochs.push_back(source.batcher->epochs_done() +
                     draws / draws_per_token * source.part->share / source.part->tokens);
  }
  return epochs;
}

}  // namespace deeppipe
