#include "model/spec/positions.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace deeppipe {
namespace {

std::vector<float> Sinusoids(const ModelSpec& spec) {
  // As in fairseq, where places 0 and 1 are reserved, and an odd width's last column is 0.
  constexpr int kFirstPlace = 2;
  const int half = spec.hidden / 2;
  std::vector<float> table(static_cast<size_t>(spec.window_rows()) * spec.hidden);
  for (int i = 0; i < half; ++i) {
    const double frequency = std::exp(-i * std::log(10000.0) / (half - 1));
    for (int64_t row = 0; row < spec.window_rows(); ++row) {
      const double angle = static_cast<double>(row + kFirstPlace) * frequency;
      table[row * spec.hidden + i] = static_cast<float>(std::sin(angle));
      table[row * spec.hidden + half + i] = static_cast<float>(std::cos(angle));
    }
  }
  return table;
}

// Between the waves that are stretched and those that are not, it blends the two.
float Stretched(float frequency, const RopeStretch& stretch) {
  if (stretch.factor == 1) return frequency;
  const double turns = stretch.original_window * frequency / (2 * std::numbers::pi);
  const double kept = (turns - stretch.low_turns) / (stretch.high_turns - stretch.low_turns);
  return static_cast<float>(frequency *
                            std::lerp(1 / stretch.factor, 1.0, std::clamp(kept, 0.0, 1.0)));
}

// The angles are rounded to fp32 at each step, as they were when public models were trained.
std::vector<float> RotaryAngles(const ModelSpec& spec) {
  const int width = spec.head_dim;
  std::vector<float> table(static_cast<size_t>(spec.window_rows()) * width);
  for (int i = 0; i < width / 2; ++i) {
    const double exponent = static_cast<float>(2 * i) / static_cast<float>(width);
    const float frequency =
        Stretched(1 / static_cast<float>(std::pow(spec.rope_theta, exponent)), spec.rope_stretch);
    for (int64_t row = 0; row < spec.window_rows(); ++row) {
      const double angle = static_cast<float>(row) * frequency;
      table[row * width + i] = static_cast<float>(std::cos(angle));
      table[row * width + width / 2 + i] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace

std::vector<float> PositionTable(const ModelSpec& spec) {
  return spec.block.rotary ? RotaryAngles(spec) : Sinusoids(spec);
}

}  // namespace deeppipe
