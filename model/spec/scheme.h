// The constants with which a residual scheme starts and trains one stack.
#pragma once

#include <memory>

namespace deeppipe {

class Residual;
struct SublayerPlace;

// In a stack of L layers, the depth-scaled rate of a tensor is lr * min(1, 6 / L)^power.
//
// Adam gives every weight a step of the same size, and at first the steps of all L layers add up.
// So a tensor that acts on the stream at full strength needs the power 1, and one whose effect the
// scheme already divides by the root of L needs 1/2.
struct RatePowers {
  double stream = 0;  // For tensors whose reach is Reach::kStream.
  double branch = 0;  // For those whose reach is Reach::kBranch.
};

struct ResidualScheme {
  // Makes the code that joins one sublayer's branch to the stream.
  std::unique_ptr<Residual> (*make)(const SublayerPlace&) = nullptr;
  double alpha = 1;        // Multiplies the stream before a branch is added to it.
  double beta = 1;         // Multiplies the initial value, output and feed-forward matrices.
  double output_gain = 1;  // Also multiplies the initial matrices that end a branch.
  // Whether the matrices of layer l of N, counted from 1, start N - l + 1 times smaller.
  bool shrinks_low_layers = false;
  // Whether one more LayerNorm follows the stack's last layer.
  bool ends_with_norm = false;
  // Whether the stack's output has passed through a norm, be it that one or a sublayer's.
  bool normalizes = true;
  // Whether a layer that is added to a trained model starts with those matrices at 0, which makes
  // it the identity.
  bool grows_from_zero = false;
  RatePowers rate_powers;
};

}  // namespace deeppipe
