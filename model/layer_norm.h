// A LayerNorm's parameters and kept values, as arguments of the fused operation.
#pragma once

#include <string>

#include "model/part.h"

namespace deeppipe {

struct LayerNormKept {
  Tensor normalized;
  Tensor inverse_deviation;

  static LayerNormKept Bind(Arena& arena, const ModelSpec& spec, int rows);
};

class LayerNorm {
 public:
  LayerNorm() = default;  // None: it leaves arguments as they are.
  LayerNorm(const std::string& name, const ModelSpec& spec, float lr_scale,
            ParameterLayout& layout);

  // The norm at a stack's end, which only Pre-LN has.
  static LayerNorm Final(const ModelSpec& spec, Stack stack, ParameterLayout& layout);

  explicit operator bool() const { return gain_.rows > 0; }

  // Run the operation with this norm added to `args`.
  void Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const;
  void Backward(const Pass& pass, const LayerNormKept& kept, AddNormBackwardArgs args) const;

 private:
  Parameter gain_;
  Parameter bias_;
};

}  // namespace deeppipe
