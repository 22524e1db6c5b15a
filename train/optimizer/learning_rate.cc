#include "train/optimizer/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

constexpr int64_t kLeastRampSteps = 100;
constexpr double kDecayShare = 0.2;  // Of a run under WSD.

// The rate as a share of its peak. `step` counts from 1 to `total_steps`.
double Share(const proto::OptimizerConfig& config, int64_t step, int64_t total_steps) {
  const auto now = static_cast<double>(step);
  const auto warmup = static_cast<double>(config.warmup_steps());
  if (now <= warmup) return now / warmup;
  // Both falls would reach the floor one step after the last, so a floor of 0 wastes no step.
  const auto above_floor = [&](double share) {
    return std::lerp(config.final_lr_share(), 1.0, share);
  };
  switch (ChoiceOf<proto::OptimizerConfig::Schedule>(config.schedule())) {
    case proto::OptimizerConfig::INVERSE_SQRT:
      return std::sqrt(std::max(warmup, 1.0) / now);
    case proto::OptimizerConfig::COSINE: {
      const double done = (now - warmup - 1) / (static_cast<double>(total_steps) - warmup);
      return above_floor((1 + std::cos(std::numbers::pi * done)) / 2);
    }
    case proto::OptimizerConfig::WSD: {
      const auto total = static_cast<double>(total_steps);
      const double held = std::max(warmup, total - std::round(kDecayShare * total));
      return now <= held ? 1 : above_floor(1 - std::sqrt((now - held - 1) / (total - held)));
    }
    case proto::OptimizerConfig::CONSTANT:
      break;
  }
  return 1;
}

double RampFactor(const proto::RateRamp& ramp, int64_t step) {
  if (step >= ramp.step() + ramp.steps()) return 1;
  return std::lerp(ramp.factor(), 1.0,
                   static_cast<double>(step - ramp.step()) / static_cast<double>(ramp.steps()));
}

}  // namespace

// Adam moves every weight of a matrix by about the rate, so its output moves in proportion to its
// width. At the rate that suits one stack, a translator learns to ignore its source.
double DefaultRate(const proto::ModelConfig& model) {
  constexpr double kNarrow = 64;
  const bool translates = model.encoder_layers() > 0 && model.decoder_layers() > 0;
  return (translates ? 0.002 : 0.004) * std::min(1.0, kNarrow / model.hidden());
}

// A schedule that falls to the run's end needs room to do so. Under any other, the run's length
// must not matter, so that a run which is made longer equals one that was so long from the start.
int64_t DefaultWarmup(const proto::Config& config) {
  const int64_t usual = proto::OptimizerConfig().warmup_steps();
  const proto::TrainConfig& train = config.train();
  const bool must_fall =
      NeedsTotalSteps(config.optimizer()) && !train.has_epochs() && train.steps() > 0;
  return must_fall ? std::min(usual, train.steps() / 2) : usual;
}

bool NeedsTotalSteps(const proto::OptimizerConfig& config) {
  switch (ChoiceOf<proto::OptimizerConfig::Schedule>(config.schedule())) {
    case proto::OptimizerConfig::CONSTANT:
    case proto::OptimizerConfig::INVERSE_SQRT:
      return false;
    case proto::OptimizerConfig::COSINE:
    case proto::OptimizerConfig::WSD:
      break;
  }
  return true;
}

void SetSchedule(const proto::OptimizerConfig& before, const proto::OptimizerConfig& config,
                 int64_t total_steps, proto::Progress& progress) {
  const int64_t step = progress.step();
  if (total_steps <= step) return;
  const bool knows_old_rate = step > 0 && (progress.has_total_steps() || !NeedsTotalSteps(before));
  const double jump = knows_old_rate ? Share(before, step, progress.total_steps()) /
                                           Share(config, step, total_steps)
                                     : 1;
  if (jump != 1) {
    proto::RateRamp& ramp = *progress.mutable_ramp();
    ramp.set_factor(RampFactor(ramp, step) * jump);
    ramp.set_step(step);
    ramp.set_steps(std::max(config.warmup_steps(), kLeastRampSteps));
    if (NeedsTotalSteps(config)) ramp.set_steps(std::min(ramp.steps(), total_steps - step));
  }
  progress.clear_total_steps();
  if (NeedsTotalSteps(config)) progress.set_total_steps(total_steps);
}

double NextRate(const proto::OptimizerConfig& config, const proto::Progress& progress) {
  const int64_t step = progress.step() + 1;
  return config.lr() * Share(config, step, progress.total_steps()) *
         RampFactor(progress.ramp(), step);
}

}  // namespace deeppipe
