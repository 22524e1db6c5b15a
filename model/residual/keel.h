// Keel, which computes N'(alpha x + f(N(x))). From arXiv:2601.19895.
#pragma once

#include "model/residual/pre_norm.h"

namespace deeppipe {

class Keel final : public Residual {
 public:
  explicit Keel(const SublayerPlace& place)
      : alpha_(place.layer.index == 0 ? 1 : static_cast<float>(place.scheme().alpha)),
        normed_(place, Reach::kBranch),
        second_(LayerNorm::Second(place,
                                  {.reach = Reach::kStream, .makes_logits = place.ends_model})) {}

  bool passes_stream_on() const override { return false; }
  void Reserve(Binder& memory) const override { Bind(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Views views = Bind(memory);
    const Tensor stream = pass.Stream(memory.stack());
    branch.unfinished.Finish(pass.backend);
    normed_.Forward(pass, views.normed, {.residual = stream}, branch, branch.output);
    second_.Forward(pass, views.second,
                    {.residual = stream,
                     .alpha = alpha_,
                     .branch = branch.output,
                     .dropout = branch.dropout,
                     .out = stream});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Views views = Bind(memory);
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    second_.Backward(pass, views.second,
                     branch.Into({.d_out = d_stream, .alpha = alpha_, .d_residual = d_stream}));
    pass.backend.AddNormBackward(
        normed_.Backward(pass, views.normed, branch, d_stream, /*accumulate=*/true));
  }

 private:
  struct Views {
    NormedBranch::Views normed;
    LayerNormKept second;
  };
  Views Bind(Binder& memory) const { return {normed_.Bind(memory), second_.Bind(memory)}; }

  float alpha_;
  NormedBranch normed_;
  LayerNorm second_;
};

// A stack's first sublayer is plain Pre-LN, and the rest of that layer has an alpha of 1.
// Branches start as small as Pre-LN's, or that layer's would drown the embedding.
// Elsewhere, alpha is the number of sublayers, which already divides the branches' steps by L.
inline ResidualScheme KeelScheme(const SchemeSettings& settings) {
  return {.make =
              [](const SublayerPlace& place) {
                return place.number == 0 ? MakeResidual<PreNorm>(place) : MakeResidual<Keel>(place);
              },
          .alpha = 1.0 * settings.layer_sublayers * settings.layers(),
          .output_gain = PreLnScheme(settings.layers()).output_gain,
          .grows_from_zero = true,
          .has_own_first_layer = true,
          .rate_powers = {.stream = 1, .branch = 0},
          .work =
              [](const SchemeSettings& /*settings*/, int /*sublayer*/) {
                return SchemeWork{.forward_floats = 2, .backward_floats = 3, .operations = 1};
              }};
}

}  // namespace deeppipe
