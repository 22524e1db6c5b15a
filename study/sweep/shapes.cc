#include "study/sweep/shapes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "model/config.h"
#include "model/description.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

constexpr int kMaxHidden = 16'384;
constexpr int kMaxFfn = 65'536;
constexpr int kMaxHeads = 1024;
// Other widths rule out the fastest kernels.
constexpr int kFastMultiple = 8;

double Distance(double a, double b) { return std::abs(std::log(a / b)); }

int GroupOf(const proto::ModelConfig& model) {
  return model.has_kv_heads() ? model.heads() / model.kv_heads() : 1;
}

struct Heads {
  int count = 0;
  // Of their width from the model's own, with penalties for any other and for a slow one.
  double distance = 0;
};

std::optional<Heads> HeadsFor(const proto::Config& base, int hidden) {
  const proto::ModelConfig& model = base.model();
  if (model.has_head_dim()) {
    const double groups = 1.0 * model.heads() / GroupOf(model) * hidden / model.hidden();
    const int count =
        std::clamp(static_cast<int>(std::lround(groups)), 1, kMaxHeads / GroupOf(model));
    return Heads{count * GroupOf(model), Distance(count, groups)};
  }
  const int own_width = model.hidden() / model.heads();
  const bool rotary = SpecOf(base).block.rotary;
  std::optional<Heads> best;
  for (int count = GroupOf(model); count <= std::min(hidden, kMaxHeads); count += GroupOf(model)) {
    const int width = hidden / count;
    if (hidden % count != 0 || width > kMaxHeadWidth || (rotary && width % 2 != 0)) continue;
    const bool slower = width % kFastMultiple != 0 && own_width % kFastMultiple == 0;
    const double distance =
        Distance(width, own_width) + (width != own_width ? 1.5 : 0) + (slower ? 0.5 : 0);
    if (!best || distance < best->distance) best = {count, distance};
  }
  return best;
}

// The multiple of `step`, up to `most`, for which `parameters` comes nearest to the target.
int Nearest(int64_t target, int step, int most, FunctionRef<int64_t(int)> parameters) {
  const auto excess = [&](int count) { return parameters(count * step) - target; };
  int low = 1;
  int high = most / step;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (excess(middle) < 0 ? low : high) = middle;
  }
  return step * (std::abs(excess(low)) <= std::abs(excess(high)) ? low : high);
}

proto::Config Reshaped(proto::Config config, int hidden, int heads) {
  proto::ModelConfig& model = *config.mutable_model();
  const double ffn = 1.0 * model.ffn() * hidden / model.hidden();
  model.set_ffn(std::clamp(static_cast<int>(std::lround(ffn)), 1, kMaxFfn));
  if (model.has_kv_heads()) model.set_kv_heads(heads / GroupOf(model));
  model.set_hidden(hidden);
  model.set_heads(heads);
  return config;
}

}  // namespace

int64_t ParametersOf(const proto::Config& config) { return CountParameters(SpecOf(config)); }

proto::Config WithWidth(proto::Config config, int hidden) {
  if (hidden == config.model().hidden()) return config;
  const std::optional<Heads> heads = HeadsFor(config, hidden);
  if (heads) return Reshaped(std::move(config), hidden, heads->count);
  throw UserError(
      "a width of {} cannot be divided among heads in groups of {}; use a multiple of {}", hidden,
      GroupOf(config.model()), kFastMultiple * GroupOf(config.model()));
}

// The width comes near, and the feed-forward width makes up what is left, within a limit.
proto::Config WithParameters(const proto::Config& base, int64_t target) {
  if (ParametersOf(base) == target) return base;
  // A width that is off by 1% moves the feed-forward ratio by about 3%, and heads of another width
  // weigh as much as three times that.
  constexpr double kWidthWeight = 60;
  const int group = GroupOf(base.model());
  constexpr double kSlowWidth = 0.5;
  constexpr double kMostStray = 0.07;  // Of the ratio.
  const int step = 2 * group;
  const auto at_width = [&](int hidden) {
    const int heads = base.model().has_head_dim() ? HeadsFor(base, hidden)->count : group;
    return ParametersOf(Reshaped(base, hidden, heads));
  };
  const int near = Nearest(target, group, kMaxHidden, at_width);
  const double exact =
      near * std::sqrt(static_cast<double>(target) / static_cast<double>(at_width(near)));
  int chosen = base.model().hidden();
  double least = std::numeric_limits<double>::infinity();
  for (int hidden = step; hidden <= std::min(2 * near + step, kMaxHidden); hidden += step) {
    if (kWidthWeight * Distance(hidden, exact) >= least) continue;
    const std::optional<Heads> heads = HeadsFor(base, hidden);
    if (!heads) continue;
    const double cost = kWidthWeight * Distance(hidden, exact) + heads->distance +
                        (hidden % kFastMultiple != 0 ? kSlowWidth : 0);
    if (cost >= least) continue;
    least = cost;
    chosen = hidden;
  }
  proto::Config config = WithWidth(base, chosen);
  const auto with_ffn = [&](int ffn) {
    config.mutable_model()->set_ffn(ffn);
    return ParametersOf(config);
  };
  const int in_ratio = config.model().ffn();
  const int stray = static_cast<int>(kMostStray * in_ratio);
  const int multiple = in_ratio >= 32 * kFastMultiple ? kFastMultiple : 2;
  const auto least_ffn = static_cast<int>(RoundUp(in_ratio - stray, multiple));
  const int most_ffn = std::max(least_ffn, (in_ratio + stray) / multiple * multiple);
  with_ffn(std::clamp(Nearest(target, multiple, kMaxFfn, with_ffn), least_ffn, most_ffn));
  return config;
}

}  // namespace deeppipe
