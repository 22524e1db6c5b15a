// The interface of a residual scheme, which is the way that a branch joins the residual stream.
#pragma once

#include <memory>
#include <optional>

#include "model/pass/binder.h"
#include "model/pass/part.h"
#include "model/pass/sublayer_place.h"

namespace deeppipe {

// A scheme may leave the last operation of a pass to the next sublayer, which fuses it with its own
// first one. Whoever runs the sublayers finishes it after the last, or before it reads the stream.
struct Unfinished {
  std::optional<AddNormArgs> forward;
  std::optional<AddNormBackwardArgs> backward;

  void Finish(Backend& backend) {
    if (forward) backend.AddNorm(*forward);
    if (backward) backend.AddNormBackward(*backward);
    *this = {};
  }
};

// The branch as a scheme sees it in the forward pass. The three tensors are operands.
struct BranchForward {
  Tensor input;   // The branch reads this.
  Tensor output;  // The scheme may have the branch write here, or into a tensor that it keeps.
  // If this is set, the scheme also writes the new stream here, for the next sublayer.
  Tensor next_input;
  Dropout dropout;  // For the branch's output.
  FunctionRef<void(const Tensor& output)> run;
  Unfinished& unfinished;
};

// The branch as a scheme sees it in the backward pass.
struct BranchBackward {
  Tensor input;          // A scheme that makes the branch's input writes it here once more.
  Tensor d_output;       // The scheme writes this operand before it runs the branch.
  Tensor d_output_bias;  // It also adds that operand's rows into this.
  Dropout dropout;
  // Writes the gradient of the branch's input into an fp32 tensor, or adds it there.
  FunctionRef<void(const Tensor& d_input, bool accumulate)> run;
  Unfinished& unfinished;

  // The operation, made to take its gradient through the dropout and into the branch's output.
  AddNormBackwardArgs Into(AddNormBackwardArgs args) const {
    args.dropout = dropout;
    args.d_branch = d_output;
    args.d_branch_bias = d_output_bias;
    return args;
  }
};

// Both passes change the pass's stream, or its gradient, in place. The gradients of the scheme's
// own parameters are computed in B.
class Residual {
 public:
  virtual ~Residual() = default;

  // Whether the branch's input is the stream itself. It is then already written when Forward
  // starts, and is kept for W. Otherwise the scheme writes it in both passes.
  virtual bool passes_stream_on() const { return true; }
  // Where any other scheme wants the stream as an operand before Forward starts, if it does.
  virtual Tensor StreamOperand(Binder& /*memory*/) const { return {}; }
  // The part of the stream that Forward changes.
  virtual Tensor Stream(const Pass& pass, Stack stack) const { return pass.Stream(stack); }
  // Takes the place of Forward in a layer that evaluation leaves out.
  virtual void Skip(const Pass& /*pass*/, Stack /*stack*/) const {}
  // Takes from `memory` exactly what the two passes take.
  virtual void Reserve(Binder& memory) const = 0;

  virtual void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const = 0;
  virtual void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const = 0;
};

template <typename Scheme>
std::unique_ptr<Residual> MakeResidual(const SublayerPlace& place) {
  return std::make_unique<Scheme>(place);
}

}  // namespace deeppipe
