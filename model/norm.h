// The ways in which a sublayer can join the residual stream. Each is defined here and nowhere else.
#pragma once

#include <cstdint>
#include <string_view>

namespace deeppipe {

enum class Stack : uint8_t { kEncoder, kDecoder };

struct Depth {
  int encoder = 0;
  int decoder = 0;

  int of(Stack stack) const { return stack == Stack::kEncoder ? encoder : decoder; }
  int total() const { return encoder + decoder; }
  bool has_both() const { return encoder > 0 && decoder > 0; }
};

// A number for each of the two groups of a layer's parameters whose rate falls with the depth.
// Query and key projections are in neither: they only choose among values, and keep the full rate.
struct ByRole {
  double stream = 0;  // LayerNorm gains and biases, gates, and the bias that ends a branch.
  double branch = 0;  // The value, output and feed-forward matrices, and the biases among them.
};

struct Norm {
  enum class Form : uint8_t {
    kAfter,   // LayerNorm(alpha x + f(x))
    kBefore,  // x + f(LayerNorm(x)), and one more LayerNorm at the stack's end
    kGated,   // x + g f(x)
  };
  Form form = Form::kAfter;
  double alpha = 1;
  // The initial gain of the value, attention output and feed-forward matrices.
  double beta = 1;
  // Whether layer l of N, from 1, starts N - l + 1 times smaller.
  bool shrinks_low_layers = false;
  // In a stack of L layers, the depth-scaled rate is lr * min(1, 6 / L)^power.
  ByRole rate_powers;
};

// `name` is a value of model.norm, and `depth` is that of the whole model.
Norm NormNamed(std::string_view name, Stack stack, Depth depth);

}  // namespace deeppipe
