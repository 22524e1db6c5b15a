// ReZero, which computes x + g f(x), where each sublayer learns its own gate g, starting from 0.
#pragma once

#include "model/residual/residual.h"

namespace deeppipe {

class ReZero final : public Residual {
 public:
  explicit ReZero(const SublayerPlace& place)
      : hidden_(place.spec.hidden),
        gate_(place.table.Add(place.layer, {{.name = place.name + "_gate",
                                             .shape = {1},
                                             .role = Role::kGate,
                                             .reach = Reach::kStream,
                                             .exact = true}})) {}

  void Reserve(Binder& memory) const override { KeptOutput(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Tensor stream = pass.Stream(memory.stack());
    const Tensor output = KeptOutput(memory);
    branch.run(output);
    pass.backend.AddNorm({.residual = stream,
                          .branch = output,
                          .dropout = branch.dropout,
                          .gate = pass.parameters.Exact(gate_),
                          .out = stream,
                          .operand = branch.next_input});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Tensor d_stream = pass.StreamGradient(memory.stack());
    pass.backend.AddNormBackward({.d_out = d_stream,
                                  .dropout = branch.dropout,
                                  .gate = pass.parameters.Exact(gate_),
                                  .branch = KeptOutput(memory),
                                  .d_residual = d_stream,
                                  .d_branch = branch.d_output,
                                  .d_gate = pass.parameters.Gradient(gate_),
                                  .d_branch_bias = branch.d_output_bias});
    branch.run(d_stream, /*accumulate=*/true);
  }

 private:
  // The gate's gradient needs f(x).
  Tensor KeptOutput(Binder& memory) const {
    return memory.Operand(Lifetime::kFromForward, hidden_);
  }

  int hidden_;
  Parameter gate_;
};

// With no norm on the stream, every tensor acts through a branch, which is one of L that add up.
inline ResidualScheme ReZeroScheme() {
  return {.make = MakeResidual<ReZero>,
          .normalizes = false,
          .rate_powers = {.stream = 0.5, .branch = 0.5}};
}

}  // namespace deeppipe
