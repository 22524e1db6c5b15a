#include "train/health/health.h"

#include <fmt/format.h>

namespace deeppipe {

Health::Health(const TrainingInput& input, const proto::Progress& progress, Validator& validator,
               Stopping& stopping)
    : validator_(validator), stopping_(stopping), spikes_(progress.sound_loss()) {
  if (input.counts) stalls_.emplace(input.config, input.counts->training_nll(), progress.stall());
}

std::optional<std::string> Health::Observe(const StepMetrics& metrics) {
  if (metrics.target_tokens > 0) spikes_.Observe(metrics.step - 1, metrics.nll);
  skips_in_a_row_ = metrics.skipped ? skips_in_a_row_ + 1 : 0;
  if (metrics.skipped)
    return fmt::format("step {} is skipped: its gradient is not finite", metrics.step);
  if (!stalls_) return std::nullopt;
  return stalls_->Observe(metrics, [&] {
    std::optional<double> gain;
    stopping_.Evaluate([&] { gain = validator_.SampleSourceGain(); });
    return gain;
  });
}

std::optional<std::string> Health::JudgeLastWeights(int64_t step) {
  const std::optional<double> nll = validator_.SampleTrainingNll();
  if (!nll) return std::nullopt;
  spikes_.Observe(step, *nll);
  const proto::SoundLoss& sound = spikes_.state();
  if (sound.step() == step || !sound.has_nll()) return std::nullopt;
  return fmt::format(
      "the loss jumped after step {}, from {:.2f}, and is now {:.2f}. The newest checkpoint up to "
      "that step, if there is one, is kept; {}",
      sound.step(), sound.nll(), *nll, kDivergenceCure);
}

void Health::Store(proto::Progress& progress) const {
  if (stalls_) *progress.mutable_stall() = stalls_->state();
  *progress.mutable_sound_loss() = spikes_.state();
}

}  // namespace deeppipe
