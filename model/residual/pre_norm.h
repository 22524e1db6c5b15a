// Pre-LN, which computes x + f(LayerNorm(x)), and ends each stack with one more LayerNorm.
#pragma once

#include <cmath>

#include "model/residual/normed_branch.h"

namespace deeppipe {

class PreNorm final : public Residual {
 public:
  explicit PreNorm(const SublayerPlace& place) : normed_(place) {}

  bool passes_stream_on() const override { return false; }
  void Reserve(Binder& memory) const override { normed_.Bind(memory); }

  // One operation adds the branch before to the stream, and normalises the sum for this branch.
  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Tensor stream = pass.Stream(memory.stack());
    normed_.Forward(pass, normed_.Bind(memory),
                    branch.unfinished.forward.value_or(AddNormArgs{.residual = stream}), branch,
                    branch.output);
    branch.unfinished.forward = {
        .residual = stream, .branch = branch.output, .dropout = branch.dropout, .sum = stream};
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    pass.backend.AddNormBackward(
        branch.Into(branch.unfinished.backward.value_or(AddNormBackwardArgs{.d_out = d_stream})));
    branch.unfinished.backward =
        normed_.Backward(pass, normed_.Bind(memory), branch, d_stream, /*accumulate=*/true);
  }

 private:
  NormedBranch normed_;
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
