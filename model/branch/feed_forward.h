// The feed-forward branch of two projections, with ReLU or GELU between them.
#pragma once

#include "model/branch/branch.h"
#include "model/modules/projection.h"

namespace deeppipe {

class FeedForward final : public Branch {
 public:
  FeedForward(const SublayerPlace& place, Activation activation)
      : activation_(activation),
        in_(place, place.spec.hidden, {{"ffn.fc1", place.spec.ffn, Reach::kBranch}}),
        out_(Projection::ToStream(place, place.spec.ffn, "ffn.fc2")) {}

  Arithmetic ArithmeticFor(Lengths lengths) const override {
    return {.projections = lengths.own * (in_.weights() + out_.weights())};
  }
  void Reserve(Binder& memory) const override { Bind(memory); }
  Tensor OutputBiasGradient(const Pass& pass) const override { return out_.BiasGradient(pass); }

  void Forward(const Pass& pass, Binder& memory, const Tensor& input,
               const Tensor& output) const override {
    const Views views = Bind(memory);
    in_.Forward(pass, {.x = input,
                       .activation = activation_,
                       .y = views.activated,
                       .pre_activation = views.projected});
    out_.Forward(pass, {.x = views.activated, .y = output});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchGradients& gradients,
                Halves& halves) const override {
    const Views views = Bind(memory);
    halves.Weight([&] { out_.BackwardWeight(pass, views.activated, gradients.d_output); });
    halves.Input([&] {
      out_.BackwardInput(pass, {.dy = gradients.d_output,
                                .activation = activation_,
                                .kept = views.projected ? views.projected : views.activated,
                                .dx = views.d_projected,
                                .d_bias = in_.BiasGradient(pass)});
    });
    halves.Weight([&] { in_.BackwardWeight(pass, gradients.input, views.d_projected); });
    halves.Input([&] {
      in_.BackwardInput(
          pass,
          {.dy = views.d_projected, .dx = gradients.d_input, .accumulate = gradients.accumulate});
    });
  }

 private:
  struct Views {
    Tensor projected;  // ReLU does not keep this, since its slope can be read from its output.
    Tensor activated;
    Tensor d_projected;
  };
  Views Bind(Binder& memory) const {
    const auto take = [&](Lifetime lifetime) { return memory.Operand(lifetime, in_.width()); };
    return {activation_ == Activation::kRelu ? Tensor{} : take(Lifetime::kFromForward),
            take(Lifetime::kFromForward), take(Lifetime::kFromBackward)};
  }

  Activation activation_;
  Projection in_;
  Projection out_;
};

}  // namespace deeppipe
