#include "train/optimizer/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/io/choice.h"

namespace deeppipe {

// Adam moves every weight of a matrix by about the rate, so its output moves in proportion to its
// width. At the narrow model's rate, a wide translator learns to ignore its source.
double DefaultRate(const proto::ModelConfig& model) {
  const double narrow = proto::ModelConfig().hidden();
  return proto::OptimizerConfig().lr() * std::min(1.0, narrow / model.hidden());
}

bool NeedsTotalSteps(const proto::OptimizerConfig& config) {
  switch (ChoiceOf<proto::OptimizerConfig::Schedule>(config.schedule())) {
    case proto::OptimizerConfig::CONSTANT:
    case proto::OptimizerConfig::INVERSE_SQRT:
      return false;
    case proto::OptimizerConfig::COSINE:
      break;
  }
  return true;
}

double LearningRate(const proto::OptimizerConfig& config, int64_t step, int64_t total_steps) {
  const auto now = static_cast<double>(step);
  const auto warmup = static_cast<double>(config.warmup_steps());
  if (now <= warmup) return config.lr() * now / warmup;
  switch (ChoiceOf<proto::OptimizerConfig::Schedule>(config.schedule())) {
    case proto::OptimizerConfig::INVERSE_SQRT:
      return config.lr() * std::sqrt(std::max(warmup, 1.0) / now);
    case proto::OptimizerConfig::COSINE: {
      // It would reach 0 one step after the last, so no step is wasted.
      const double done = (now - warmup - 1) / (static_cast<double>(total_steps) - warmup);
      return config.lr() * (1 + std::cos(std::numbers::pi * done)) / 2;
    }
    case proto::OptimizerConfig::CONSTANT:
      break;
  }
  return config.lr();
}

}  // namespace deeppipe
