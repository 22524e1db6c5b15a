#include "train/validation/validations.h"

namespace deeppipe {

Validations::Validations(Engine& engine, const TrainingInput& input,
                         const proto::Progress& progress, Stopping& stopping)
    : every_(input.config.train().validate_every()),
      stopping_(stopping),
      validator_(engine, input.config, input.corpus, input.counts.get(),
                 [&stopping] { return stopping.Requested(); }),
      yardstick_{input.corpus.valid_fingerprint, input.config.train().best_by()},
      patience_(validator_.enabled() ? input.config.train().patience() : 0, yardstick_,
                progress.patience()),
      owed_(progress.owes_validation() && validator_.enabled()) {}

std::optional<Validation> Validations::AfterStep(int64_t step, bool is_last) {
  owed_ = validator_.enabled() && (is_last || IsDue(step, every_));
  return PayOwed();
}

std::optional<Validation> Validations::PayOwed() {
  std::optional<Validation> validation;
  if (owed_) stopping_.Evaluate([&] { validation = validator_.Validate(); });
  if (!validation) return std::nullopt;
  owed_ = false;
  patience_.Observe(Record(*validation));
  return validation;
}

std::optional<Validation> Validations::BeforeFirstStep() {
  std::optional<Validation> validation;
  if (validator_.enabled()) stopping_.Evaluate([&] { validation = validator_.Validate(); });
  return validation;
}

proto::Progress Validations::Record(const Validation& validation) const {
  proto::Progress record;
  record.set_valid_nll(validation.nll);
  if (const auto chrf = validation.chrf()) record.set_valid_chrf(*chrf);
  if (const auto bleu = validation.bleu()) record.set_valid_bleu(*bleu);
  record.set_valid_fingerprint(yardstick_.valid_fingerprint);
  record.set_best_by(yardstick_.best_by);
  *record.mutable_patience() = patience_.state();
  return record;
}

void Validations::Store(const std::optional<Validation>& validation,
                        proto::Progress& progress) const {
  progress.clear_valid_nll();
  progress.clear_valid_chrf();
  progress.clear_valid_bleu();
  progress.clear_valid_fingerprint();
  if (validation) progress.MergeFrom(Record(*validation));
  *progress.mutable_patience() = patience_.state();
  progress.set_owes_validation(owed_);
}

}  // namespace deeppipe
