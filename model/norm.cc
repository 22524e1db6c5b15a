#include "model/norm.h"

#include <glog/logging.h>

#include <cmath>

namespace deeppipe {
namespace {

// Adam gives every parameter a step of the same size, and at first the steps of all L layers add
// up. So a parameter that acts on the stream itself needs the power 1, and one whose effect the
// norm already divides by the root of L needs 1/2.
constexpr ByRole kPostLnPowers = {.stream = 1, .branch = 1};
// DeepNorm's beta / alpha does that for the matrices, and so do matrices that start small.
constexpr ByRole kSmallBranchPowers = {.stream = 1, .branch = 0.5};
// Without a norm on the stream, all parameters act through a branch, among L that add up.
constexpr ByRole kOpenStreamPowers = {.stream = 0.5, .branch = 0.5};

// Wang et al., "DeepNet: Scaling Transformers to 1,000 Layers", arXiv:2203.00555.
Norm DeepNorm(Stack stack, Depth depth) {
  const auto with = [](double alpha, double beta) {
    return Norm{.alpha = alpha, .beta = beta, .rate_powers = kSmallBranchPowers};
  };
  const double layers = depth.of(stack);
  if (!depth.has_both()) return with(std::pow(2 * layers, 0.25), std::pow(8 * layers, -0.25));
  if (stack == Stack::kDecoder) {
    return with(std::pow(3 * layers, 0.25), std::pow(12 * layers, -0.25));
  }
  const double k = std::pow(std::pow(layers, 4) * depth.decoder, 1.0 / 16);
  return with(0.81 * k, 0.87 / k);
}

}  // namespace

Norm NormNamed(std::string_view name, Stack stack, Depth depth) {
  if (name == "deepnorm") return DeepNorm(stack, depth);
  if (name == "pre_ln") return {.form = Norm::Form::kBefore, .rate_powers = kOpenStreamPowers};
  if (name == "rezero") return {.form = Norm::Form::kGated, .rate_powers = kOpenStreamPowers};
  if (name == "post_ln_init")
    return {.shrinks_low_layers = true, .rate_powers = kSmallBranchPowers};
  CHECK_EQ(name, "post_ln");
  return {.rate_powers = kPostLnPowers};
}

}  // namespace deeppipe
