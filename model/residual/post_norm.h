// The schemes that compute LayerNorm(alpha x + f(x)): DeepNorm, Post-LN and Post-LN-init.
#pragma once

#include <cmath>

#include "model/modules/layer_norm.h"
#include "model/residual/residual.h"

namespace deeppipe {

class PostNorm final : public Residual {
 public:
  explicit PostNorm(const SublayerPlace& place)
      : alpha_(static_cast<float>(place.spec.scheme(place.layer.stack).alpha)),
        norm_(LayerNorm::After(place)) {}

  void Reserve(Binder& memory) const override { norm_.Bind(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Tensor stream = pass.Stream(memory.stack());
    branch.run(branch.output);
    norm_.Forward(pass, norm_.Bind(memory),
                  {.residual = stream,
                   .alpha = alpha_,
                   .branch = branch.output,
                   .dropout = branch.dropout,
                   .out = stream,
                   .operand = branch.next_input});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    norm_.Backward(pass, norm_.Bind(memory),
                   branch.Into({.d_out = d_stream, .alpha = alpha_, .d_residual = d_stream}));
    branch.run(d_stream, /*accumulate=*/true);
  }

 private:
  float alpha_;
  LayerNorm norm_;
};

inline ResidualScheme PostLnScheme() {
  return {.make = MakeResidual<PostNorm>, .rate_powers = {.stream = 1, .branch = 1}};
}

// Matrices that start small move the stream less, so they need a milder rule for their rate.
inline ResidualScheme PostLnInitScheme() {
  return {.make = MakeResidual<PostNorm>,
          .shrinks_low_layers = true,
          .rate_powers = {.stream = 1, .branch = 0.5}};
}

// From Wang et al., "DeepNet: Scaling Transformers to 1,000 Layers", arXiv:2203.00555. DeepNorm's
// beta / alpha already divides the effect of the matrices by the root of the depth.
inline ResidualScheme DeepNormScheme(Stack stack, Depth depth) {
  const auto with = [](double alpha, double beta) {
    return ResidualScheme{.make = MakeResidual<PostNorm>,
                          .alpha = alpha,
                          .beta = beta,
                          .rate_powers = {.stream = 1, .branch = 0.5}};
  };
  const double layers = depth.of(stack);
  if (!depth.has_both()) return with(std::pow(2 * layers, 0.25), std::pow(8 * layers, -0.25));
  if (stack == Stack::kDecoder) {
    return with(std::pow(3 * layers, 0.25), std::pow(12 * layers, -0.25));
  }
  const double k = std::pow(std::pow(layers, 4) * depth.decoder, 1.0 / 16);
  return with(0.81 * k, 0.87 / k);
}

}  // namespace deeppipe
