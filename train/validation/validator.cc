#include "train/validation/validator.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "data/batching/packer.h"
#include "data/batching/shuffle.h"
#include "data/stored_examples.h"
#include "data/wrong_sources.h"
#include "engine/input.h"
#include "train/validation/valid_translations.h"

namespace deeppipe {
namespace {

constexpr int64_t kSamplePairs = 256;
constexpr std::string_view kReading = "the validation text to be read";

StoredExamples Sample(const Examples& examples, int64_t count, int capacity) {
  StoredExamples sample;
  const Shuffle order(examples.size(), /*key=*/0);
  for (int64_t place = 0; place < std::min(count, examples.size()); ++place) {
    if (!Fits(examples.Lengths(order(place)), capacity)) continue;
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

Validator::Validator(Engine& engine, const proto::Config& config, const Corpus& corpus,
                     const PieceCounts* counts, std::function<bool()> stop_requested)
    : engine_(engine),
      world_(engine.rank().world),
      spec_(engine.evaluation().spec),
      corpus_(corpus),
      enabled_(LongestValidated(config, corpus) > 0),
      beam_(ValidationBeam(config)),
      stop_requested_(std::move(stop_requested)) {
  if (enabled_) world_.Together([&] { baseline_ = counts->Nll(*corpus.valid); }, kReading);
  if (enabled_ || config.train().save() || (counts != nullptr && spec_.depth.has_both())) {
    evaluator_.emplace(engine, [this] { return may_stop_ && stop_requested_(); });
  }
}

Losses Validator::TotalWithoutStopping(const Examples& pairs) {
  may_stop_ = false;
  const Losses losses = evaluator_->Total(pairs);
  may_stop_ = true;
  return losses;
}

bool Validator::WeightsWork() {
  constexpr int kPairs = 4;
  const Corpus made_up =
      SyntheticCorpus(spec_.vocabulary, spec_.depth.has_both(), spec_.window_rows());
  return std::isfinite(
      TotalWithoutStopping(Sample(*made_up.train, kPairs, spec_.window_rows())).nll);
}

std::optional<double> Validator::SampleTrainingNll() {
  // A few sentences, or as few windows as have some thousands of tokens.
  const int pairs =
      corpus_.info.documents() ? std::clamp(4096 / corpus_.train->LengthBound(), 1, 16) : 16;
  double nll = 0;
  for (const SharedExamples part : SharesOf(*corpus_.train)) {
    StoredExamples sample;
    try {
      world_.Together([&] { sample = Sample(*part.examples, pairs, spec_.window_rows()); },
                      kReading);
    } catch (const SharedError&) {
      return std::nullopt;
    }
    const Losses losses = TotalWithoutStopping(sample);
    if (losses.tokens == 0) return std::nullopt;
    nll += part.share * losses.nll / static_cast<double>(losses.tokens);
  }
  return nll;
}

Validator::Sums Validator::Measure(const Examples& pairs) {
  const Losses right = evaluator_->Total(pairs);
  Sums sums = {.nll = right.nll, .tokens = static_cast<double>(right.tokens)};
  if (!spec_.depth.has_both()) return sums;
  const WrongSources exchanged(pairs);
  if (exchanged.size() == 0) return sums;
  sums.gain = evaluator_->Total(exchanged).nll - right.nll;
  sums.gain_tokens = sums.tokens;
  return sums;
}

Validation Validator::Validate() {
  Validation validation = {.nll_baseline = baseline_};
  Sums total;
  std::vector<Sums> by_data(corpus_.mixture() != nullptr ? corpus_.mixture()->parts().size() : 0);
  for (const StoredDirection& direction : corpus_.valid_directions) {
    const Sums own = Measure(*OneDirection(*corpus_.valid, direction));
    total.Add(own);
    if (!by_data.empty()) by_data[direction.part].Add(own);
    if (corpus_.valid_directions.size() > 1 && !corpus_.info.documents() && own.tokens > 0) {
      validation.nll_by_pair.emplace_back(direction.name, own.nll / own.tokens);
    }
  }
  for (const Sums& own : by_data) {
    validation.nll_by_data.push_back(own.tokens > 0 ? std::optional(own.nll / own.tokens)
                                                    : std::nullopt);
  }
  validation.tokens = std::llround(total.tokens);
  validation.nll = total.nll / total.tokens;
  validation.source_gain = total.source_gain();
  if (spec_.depth.encoder == 0) validation.perplexity = std::exp(validation.nll);
  if (spec_.depth.encoder == 0 && corpus_.valid_bytes > 0) {
    validation.bits_per_byte =
        total.nll / std::numbers::ln2 / static_cast<double>(corpus_.valid_bytes);
  }
  if (beam_ == 0 || !std::isfinite(validation.nll)) return validation;
  // A checkpoint's snapshot also lives in the spare memory, and is no larger than the model's
  // state.
  const bool trains = engine_.purpose() == Purpose::kTraining;
  const DecoderRoom room = {
      .engine = engine_,
      .batches = engine_.rank().place.ranks,
      .spare_bytes = engine_.SpareBytes() - (trains ? engine_.StateBytes() : 0),
      .one_is_planned = trains,
      .stop_requested = stop_requested_};
  validation.translations = TranslateValidationText(room, corpus_, beam_);
  return validation;
}

std::optional<double> Validator::SampleSourceGain() {
  if (!evaluator_ || !spec_.depth.has_both()) return std::nullopt;
  const Examples& examples = enabled_ ? *corpus_.valid : *corpus_.train;
  const auto& directions = enabled_ ? corpus_.valid_directions : corpus_.train_directions;
  const int64_t each = std::max<int64_t>(2, kSamplePairs / std::ssize(directions));
  Sums total;
  for (const StoredDirection& direction : directions) {
    StoredExamples sample;
    world_.Together(
        [&] { sample = Sample(*OneDirection(examples, direction), each, spec_.window_rows()); },
        kReading);
    total.Add(Measure(sample));
  }
  return total.source_gain();
}

}  // namespace deeppipe
