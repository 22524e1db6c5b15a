// What the Llama block does to queries and keys before it attends. It may normalise each head, and
// it then turns them by their positions.
#pragma once

#include <array>

#include "model/modules/layer_norm.h"

namespace deeppipe {

// It does nothing in a model whose positions are not rotary.
class Rotary {
 public:
  // Of the queries, and of the keys.
  struct Views {
    std::array<LayerNormKept, 2> kept;
    std::array<Tensor, 2> by_head;  // In fp32, which a norm needs.
  };

  explicit Rotary(const SublayerPlace& place);
  Views Bind(Binder& memory) const;

  // Both work in place, on a tensor whose columns begin with the queries and then the keys.
  void Forward(const Pass& pass, const Views& views, const Tensor& projected) const;
  void Backward(const Pass& pass, const Views& views, const Tensor& d_projected) const;

 private:
  int HeadsOf(int part) const { return part == 0 ? spec_.heads : spec_.kv_heads(); }
  Tensor Part(const Tensor& projected, int part) const;
  Tensor BothParts(const Tensor& projected) const;
  void Turn(const Pass& pass, RotateArgs args) const;

  const ModelSpec& spec_;
  Stack stack_;
  std::array<LayerNorm, 2> norms_;
};

}  // namespace deeppipe
