// The Llama block's feed-forward branch, which computes down(silu(gate(x)) * up(x)).
#pragma once

#include "model/branch/branch.h"
#include "model/modules/projection.h"

namespace deeppipe {

class SwiGlu final : public Branch {
 public:
  // Like queries and keys, the gate only chooses among values, so the depth does not change it.
  explicit SwiGlu(const SublayerPlace& place)
      : in_(place, place.spec.hidden,
            {{"ffn.gate_proj", place.spec.ffn, Reach::kIndirect},
             {"ffn.up_proj", place.spec.ffn, Reach::kBranch}}),
        out_(Projection::ToStream(place, place.spec.ffn, "ffn.down_proj")) {}

  Arithmetic ArithmeticFor(Lengths lengths) const override {
    return {.projections = lengths.own * (in_.weights() + out_.weights())};
  }
  void Reserve(Binder& memory) const override { Bind(memory); }
  Tensor OutputBiasGradient(const Pass& pass) const override { return out_.BiasGradient(pass); }

  void Forward(const Pass& pass, Binder& memory, const Tensor& input,
               const Tensor& output) const override {
    const Views views = Bind(memory);
    in_.Forward(pass, {.x = input, .y = views.projected});
    pass.backend.SwiGlu({.projected = views.projected, .out = views.passing});
    out_.Forward(pass, {.x = views.passing, .y = output});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchGradients& gradients,
                Halves& halves) const override {
    const Views views = Bind(memory);
    halves.Input([&] {
      out_.BackwardInput(pass, {.dy = gradients.d_output, .dx = views.gated});
      pass.backend.SwiGlu({.projected = views.projected,
                           .out = views.gated,
                           .d_out = views.gated,
                           .d_projected = views.d_projected});
    });
    halves.Weight([&] { out_.BackwardWeight(pass, views.gated, gradients.d_output); });
    halves.Weight([&] { in_.BackwardWeight(pass, gradients.input, views.d_projected); });
    halves.Input([&] {
      in_.BackwardInput(
          pass,
          {.dy = views.d_projected, .dx = gradients.d_input, .accumulate = gradients.accumulate});
    });
  }

 private:
  // F does not keep the gated values, since B can write them again in passing, for W.
  struct Views {
    Tensor projected;
    Tensor passing;
    Tensor gated;
    Tensor d_projected;
  };
  Views Bind(Binder& memory) const {
    using enum Lifetime;
    return {memory.Operand(kFromForward, in_.width()), memory.Operand(kWithinPass, in_.width() / 2),
            memory.Operand(kFromBackward, in_.width() / 2),
            memory.Operand(kFromBackward, in_.width())};
  }

  Projection in_;
  Projection out_;
};

}  // namespace deeppipe
