// Sandwich norms, which compute x + N'(f(N(x))). From Kim et al., "Peri-LN", arXiv:2502.02732.
#pragma once

#include <cmath>

#include "model/residual/normed_branch.h"

namespace deeppipe {

class Sandwich final : public Residual {
 public:
  // The second norm sets a branch's size, so its gain starts as small as Pre-LN's branches do.
  explicit Sandwich(const SublayerPlace& place)
      : normed_(place, Reach::kBranch),
        second_(LayerNorm::Second(
            place,
            {.reach = Reach::kStream,
             .start = {static_cast<float>(0.5 / std::sqrt(2.0 * place.scheme().settings.layers()))},
             .grows_from_zero = true})) {}

  bool passes_stream_on() const override { return false; }
  void Reserve(Binder& memory) const override { Bind(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Views views = Bind(memory);
    const Tensor stream = pass.Stream(memory.stack());
    normed_.Forward(pass, views.normed,
                    branch.unfinished.forward.value_or(AddNormArgs{.residual = stream}), branch,
                    branch.output);
    second_.Forward(pass, views.second,
                    {.residual = stream,
                     .alpha = 0,
                     .branch = branch.output,
                     .dropout = branch.dropout,
                     .operand = branch.output});
    branch.unfinished.forward = {.residual = stream, .branch = branch.output, .sum = stream};
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Views views = Bind(memory);
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    branch.unfinished.Finish(pass.backend);
    second_.Backward(pass, views.second, branch.Into({.d_out = d_stream}));
    branch.unfinished.backward =
        normed_.Backward(pass, views.normed, branch, d_stream, /*accumulate=*/true);
  }

 private:
  struct Views {
    NormedBranch::Views normed;
    LayerNormKept second;
  };
  Views Bind(Binder& memory) const { return {normed_.Bind(memory), second_.Bind(memory)}; }

  NormedBranch normed_;
  LayerNorm second_;
};

// Whatever comes before the second norm acts through its gain, which is divided by the root of L.
inline ResidualScheme SandwichScheme() {
  return {.make = MakeResidual<Sandwich>,
          .ends_with_norm = true,
          .rate_powers = {.stream = 1, .branch = 0.5},
          .work = [](const SchemeSettings& /*settings*/, int /*sublayer*/) {
            return SchemeWork{.forward_floats = 2, .backward_floats = 2, .operations = 1};
          }};
}

}  // namespace deeppipe
