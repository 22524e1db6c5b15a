// Runs a branch on the norm of an input.
#pragma once

#include "model/modules/layer_norm.h"
#include "model/residual/residual.h"

namespace deeppipe {

class NormedBranch {
 public:
  struct Views {
    LayerNormKept norm;
    Tensor narrow;  // In fp32, and free for the scheme to use but while Backward runs.
  };

  explicit NormedBranch(const SublayerPlace& place, Reach reach = Reach::kStream)
      : hidden_(place.spec.hidden), norm_(LayerNorm::Before(place, reach)) {}

  Views Bind(Binder& memory) const {
    return {norm_.Bind(memory), memory.Floats(Lifetime::kWithinPass, hidden_)};
  }

  // `input` gives the norm's input, as a sum or as it is.
  void Forward(const Pass& pass, const Views& views, AddNormArgs input, const BranchForward& branch,
               const Tensor& output) const {
    input.operand = branch.input;
    norm_.Forward(pass, views.norm, input);
    branch.run(output);
  }

  // The gradient of the branch's output must be written. Returns the operation that remains, which
  // writes the gradient of the norm's input to `d_input`, or adds it there.
  AddNormBackwardArgs Backward(const Pass& pass, const Views& views, const BranchBackward& branch,
                               const Tensor& d_input, bool accumulate) const {
    norm_.Repeat(pass, views.norm, branch.input);
    branch.run(views.narrow, /*accumulate=*/false);
    return norm_.BackwardArgs(
        pass, views.norm,
        {.d_out = views.narrow, .d_sum = accumulate ? d_input : Tensor(), .d_residual = d_input});
  }

 private:
  int hidden_;
  LayerNorm norm_;
};

}  // namespace deeppipe
