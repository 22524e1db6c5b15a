#include "train/validator.h"

#include <algorithm>
#include <utility>

#include "data/batching/packer.h"
#include "data/batching/shuffle.h"
#include "data/stored_examples.h"
#include "data/wrong_sources.h"
#include "engine/messages.h"

namespace deeppipe {
namespace {

constexpr int64_t kSamplePairs = 256;

StoredExamples Sample(const Examples& examples, int64_t count) {
  StoredExamples sample;
  const Shuffle order(examples.size(), /*key=*/0);
  for (int64_t place = 0; place < std::min(count, examples.size()); ++place) {
    Example example;
    examples.AppendTo(order(place), example);
    sample.Add(std::move(example));
  }
  return sample;
}

}  // namespace

void Validator::Sums::Add(const Sums& other) {
  nll += other.nll;
  tokens += other.tokens;
  gain += other.gain;
  gain_tokens += other.gain_tokens;
}

std::optional<double> Validator::Sums::source_gain() const {
  return gain_tokens > 0 ? std::optional(gain / gain_tokens) : std::nullopt;
}

Validator::Validator(Engine& engine, const proto::TrainConfig& train, const Corpus& corpus,
                     const PieceCounts* counts)
    : spec_(engine.spec()), corpus_(corpus) {
  if (corpus.valid != nullptr && train.validate_every() > 0) {
    int64_t skipped = 0;
    for (int64_t index = 0; index < corpus.valid->size(); ++index) {
      if (!Fits(corpus.valid->Lengths(index), train.microbatch_tokens())) ++skipped;
    }
    if (skipped > 0) {
      Warn(engine.rank().world,
           "skipping {} validation pair(s) longer than train.microbatch_tokens={}", skipped,
           train.microbatch_tokens());
    }
    enabled_ = skipped < corpus.valid->size();
  }
  if (counts == nullptr) return;
  if (enabled_) baseline_ = counts->Nll(*corpus.valid, train.microbatch_tokens());
  if (enabled_ || spec_.depth.has_both()) evaluator_.emplace(engine);
}

Validator::Sums Validator::Measure(const Examples& pairs) {
  const Losses right = evaluator_->Total(pairs);
  Sums sums = {.nll = right.nll, .tokens = static_cast<double>(right.tokens)};
  if (!spec_.depth.has_both()) return sums;
  const WrongSources exchanged(pairs, spec_.capacity);
  if (exchanged.size() == 0) return sums;
  sums.gain = evaluator_->Total(exchanged).nll - right.nll;
  sums.gain_tokens = sums.tokens;
  return sums;
}

Validation Validator::Validate() {
  Validation validation = {.nll_baseline = baseline_};
  Sums total;
  for (const StoredDirection& direction : corpus_.valid_directions) {
    const Sums own = Measure(*OneDirection(*corpus_.valid, direction));
    total.Add(own);
    if (corpus_.valid_directions.size() > 1 && own.tokens > 0) {
      validation.nll_by_pair.emplace_back(direction.name, own.nll / own.tokens);
    }
  }
  validation.nll = total.nll / total.tokens;
  validation.source_gain = total.source_gain();
  return validation;
}

std::optional<double> Validator::SampleSourceGain() {
  if (!evaluator_ || !spec_.depth.has_both()) return std::nullopt;
  const Examples& examples = enabled_ ? *corpus_.valid : *corpus_.train;
  const auto& directions = enabled_ ? corpus_.valid_directions : corpus_.train_directions;
  const int64_t each = std::max<int64_t>(2, kSamplePairs / std::ssize(directions));
  Sums total;
  for (const StoredDirection& direction : directions) {
    total.Add(Measure(Sample(*OneDirection(examples, direction), each)));
  }
  return total.source_gain();
}

}  // namespace deeppipe
