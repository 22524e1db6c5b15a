#include "train/health/stall_watch.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

constexpr double kAveragedSteps = 50;
// A loss that is less than this many nats under the baseline counts as being at it.
constexpr double kAtBaseline = 0.15;
// A loss that has been this far under the baseline has shown that the run could learn.
constexpr double kLeftBaseline = 0.5;
constexpr double kLeastSourceGain = 0.05;
// A run has had time to learn when its weights have had time to move. Adam moves each by about
// the rate in a step, and they start at about hidden^-0.5.
constexpr int64_t kLeastSteps = 300;
constexpr double kLeastTravel = 1.5;

}  // namespace

StallWatch::StallWatch(const proto::Config& config, double baseline, proto::StallState state)
    : config_(config), baseline_(baseline), state_(std::move(state)) {}

bool StallWatch::HasHadTime(int64_t step) const {
  return step > config_.optimizer().warmup_steps() && state_.steps() >= kLeastSteps &&
         state_.summed_lr() * std::sqrt(config_.model().hidden()) >= kLeastTravel;
}

std::optional<std::string> StallWatch::LossSymptom(int64_t step) const {
  if (state_.recent_nll() < baseline_ - kAtBaseline) return std::nullopt;
  if (state_.has_lowest_nll() && state_.lowest_nll() < baseline_ - kLeftBaseline) {
    return fmt::format(
        "the loss fell to {:.2f} and has risen to {:.2f}, where piece counts give {:.2f}",
        state_.lowest_nll(), state_.recent_nll(), baseline_);
  }
  if (!HasHadTime(step)) return std::nullopt;
  return fmt::format("the loss stays at {:.2f}, where piece counts alone give {:.2f}",
                     state_.recent_nll(), baseline_);
}

std::string StallWatch::Cure() const {
  const proto::OptimizerConfig& optimizer = config_.optimizer();
  std::vector<std::string> keys;
  if (ChoiceOf<proto::ModelConfig::Norm>(config_.model().norm()) != proto::ModelConfig::DEEPNORM) {
    keys.emplace_back("model.norm=deepnorm");
  }
  if (!optimizer.depth_scaled_lr()) keys.emplace_back("optimizer.depth_scaled_lr=true");
  keys.push_back(fmt::format("optimizer.lr={:g}", optimizer.lr() / 2));
  keys.push_back(fmt::format("optimizer.warmup_steps={}",
                             std::max<int64_t>(200, 2 * optimizer.warmup_steps())));
  return fmt::format("Start a new run with one or more of {}", fmt::join(keys, ", "));
}

std::optional<std::string> StallWatch::Observe(
    const StepMetrics& metrics, FunctionRef<std::optional<double>()> sample_source_gain) {
  if (metrics.skipped || !std::isfinite(metrics.nll) || metrics.target_tokens == 0) {
    return std::nullopt;
  }
  state_.set_steps(state_.steps() + 1);
  state_.set_summed_lr(state_.summed_lr() + metrics.lr);
  const double window = std::min(static_cast<double>(state_.steps()), kAveragedSteps);
  state_.set_recent_nll(std::lerp(state_.recent_nll(), metrics.nll, 1 / window));
  if (window == kAveragedSteps &&
      (!state_.has_lowest_nll() || state_.recent_nll() < state_.lowest_nll())) {
    state_.set_lowest_nll(state_.recent_nll());
  }
  if (warned_) return std::nullopt;

  std::optional<std::string> symptom = LossSymptom(metrics.step);
  if (!symptom && HasHadTime(metrics.step)) {
    std::optional<double> gain =
        metrics.validation ? metrics.validation->source_gain : std::nullopt;
    if (!std::exchange(sampled_, true) && !gain) gain = sample_source_gain();
    if (gain && *gain < kLeastSourceGain) {
      symptom = fmt::format(
          "the translator ignores its source, for the wrong sources cost it only {:.3f} nats a "
          "token",
          *gain);
    }
  }
  if (!symptom) return std::nullopt;
  warned_ = true;
  return fmt::format("training has stalled at step {}: {}. {}", metrics.step, *symptom, Cure());
}

}  // namespace deeppipe
