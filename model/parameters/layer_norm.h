// A LayerNorm's gain and bias, and the values that it keeps for the backward pass.
#pragma once

#include <optional>
#include <string>

#include "model/binder.h"
#include "model/part.h"
#include "model/sublayer_place.h"

namespace deeppipe {

struct LayerNormKept {
  Tensor normalized;
  Tensor inverse_deviation;
};

class LayerNorm {
 public:
  // No norm, which leaves its input as it is.
  LayerNorm() = default;
  // The norm of a sublayer. A sublayer with several gives each a suffix of its own.
  explicit LayerNorm(const SublayerPlace& place, const std::string& suffix = "_layer_norm");
  // The norm at a stack's end. If the residual scheme has none, this one leaves its input as it is.
  static LayerNorm Final(const ModelSpec& spec, Stack stack, TensorTable& table);

  explicit operator bool() const { return gain_.rows > 0; }
  LayerNormKept Bind(Binder& memory) const;

  // These run the fused operation, with this norm added to `args`.
  void Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const;
  void Backward(const Pass& pass, const LayerNormKept& kept, AddNormBackwardArgs args) const;

 private:
  LayerNorm(std::optional<LayerId> layer, const std::string& name, int width, TensorTable& table);

  std::optional<LayerId> layer_;
  Parameter gain_;
  Parameter bias_;
};

}  // namespace deeppipe
