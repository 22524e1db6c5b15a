// Pre-LN, which computes x + f(LayerNorm(x)), and ends each stack with one more LayerNorm.
#pragma once

#include <cmath>

#include "model/modules/layer_norm.h"
#include "model/residual/residual.h"

namespace deeppipe {

class PreNorm final : public Residual {
 public:
  explicit PreNorm(const SublayerPlace& place)
      : hidden_(place.spec.hidden), norm_(LayerNorm::Before(place)) {}

  bool passes_stream_on() const override { return false; }
  void Reserve(Binder& memory) const override { Bind(memory); }

  // One operation adds the branch before to the stream, and normalises the sum for this branch.
  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Tensor stream = pass.Stream(memory.stack());
    AddNormArgs first = branch.unfinished.forward.value_or(AddNormArgs{.residual = stream});
    first.operand = branch.input;
    norm_.Forward(pass, Bind(memory).norm, first);
    branch.run(branch.output);
    branch.unfinished.forward = {
        .residual = stream, .branch = branch.output, .dropout = branch.dropout, .sum = stream};
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Views views = Bind(memory);
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    AddNormBackwardArgs first =
        branch.unfinished.backward.value_or(AddNormBackwardArgs{.d_out = d_stream});
    first.dropout = branch.dropout;
    first.d_branch = branch.d_output;
    first.d_branch_bias = branch.d_output_bias;
    pass.backend.AddNormBackward(first);
    norm_.Repeat(pass, views.norm, branch.input);
    branch.run(views.d_normed, /*accumulate=*/false);
    branch.unfinished.backward = norm_.BackwardArgs(
        pass, views.norm, {.d_out = views.d_normed, .d_sum = d_stream, .d_residual = d_stream});
  }

 private:
  struct Views {
    LayerNormKept norm;
    Tensor d_normed;
  };
  Views Bind(Binder& memory) const {
    return {norm_.Bind(memory), memory.Floats(Lifetime::kWithinPass, hidden_)};
  }

  int hidden_;
  LayerNorm norm_;
};

// The branches start as in GPT-2, so that the stream's size at the top does not depend on L. That
// does not shrink their updates, of which L add up in the stream at full strength.
inline ResidualScheme PreLnScheme(int layers) {
  return {.make = MakeResidual<PreNorm>,
          .output_gain = 1 / std::sqrt(2.0 * layers),
          .ends_with_norm = true,
          .grows_from_zero = true,
          .rate_powers = {.stream = 1, .branch = 1}};
}

}  // namespace deeppipe
