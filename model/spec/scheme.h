// What a residual scheme says of one stack: its stream, its start, its rates and its cost.
#pragma once

#include <memory>
#include <string_view>

#include "model/spec/stack.h"

namespace deeppipe {

class Part;
class Residual;
class TensorTable;
struct ModelSpec;
struct SublayerPlace;

// What a scheme is made from.
struct SchemeSettings {
  Stack stack = Stack::kDecoder;
  Depth depth;  // For which its constants are computed. The model may be shallower, and grow.
  int layer_sublayers = 2;
  int sublayers = 0;  // Those that the stack really has.
  int streams = 0;
  int residual_blocks = 0;

  int layers() const { return depth.of(stack); }
};

// In a stack of L layers, the depth-scaled rate of a tensor is lr * min(1, 6 / L)^power.
//
// Adam and Muon give every weight a step of the same size, and at first the steps of all L layers
// add up. So a tensor that acts on the stream at full strength needs the power 1, and one whose
// effect the scheme already divides by the root of L needs 1/2.
struct RatePowers {
  double stream = 0;  // For tensors whose reach is Reach::kStream.
  double branch = 0;  // For those whose reach is Reach::kBranch.
};

// A stream's size, in planes. A plane has the model's width for each row of a micro-batch.
struct StreamWidth {
  int planes = 1;
  int settled = 0;  // The first of them, which no later sublayer changes.

  bool operator==(const StreamWidth&) const = default;
};

// What a sublayer's scheme costs beyond a plain sum and one norm, for each element of a plane.
struct SchemeWork {
  double forward_floats = 0;  // Read or written.
  double backward_floats = 0;
  double multiply_adds = 0;  // In F's matrix products. B has twice as many.
  int operations = 0;        // In F. B has about twice as many.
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
  // Whether its first layer differs from the rest, and so stays first when the model grows.
  bool has_own_first_layer = false;
  RatePowers rate_powers;
  SchemeWork (*work)(const SchemeSettings&, int sublayer) = nullptr;

  // A scheme with a wide stream has all three. The first part widens the embedding, and the second
  // narrows the stream again. The width is that before a sublayer, or after the last.
  std::unique_ptr<Part> (*make_start)(const ModelSpec&, Stack) = nullptr;
  std::unique_ptr<Part> (*make_end)(const ModelSpec&, Stack, TensorTable&) = nullptr;
  StreamWidth (*width)(const SchemeSettings&, int sublayer) = nullptr;

  std::string_view key;     // A key of `model` that only some schemes read.
  SchemeSettings settings;  // SchemeOf fills these in.

  bool is_wide() const { return width != nullptr; }
  StreamWidth WidthBefore(int layer) const {
    return is_wide() ? width(settings, layer * settings.layer_sublayers) : StreamWidth();
  }
  // Summed over a layer's sublayers.
  SchemeWork WorkIn(int layer) const {
    SchemeWork sum;
    for (int i = 0; i < settings.layer_sublayers && work != nullptr; ++i) {
      const SchemeWork own = work(settings, layer * settings.layer_sublayers + i);
      sum = {sum.forward_floats + own.forward_floats, sum.backward_floats + own.backward_floats,
             sum.multiply_adds + own.multiply_adds, sum.operations + own.operations};
    }
    return sum;
  }
};

}  // namespace deeppipe
