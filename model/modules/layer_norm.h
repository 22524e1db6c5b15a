// A LayerNorm's gain and bias, and the values that it keeps for the backward pass. In a model
// without biases it is RMSNorm.
#pragma once

#include <optional>
#include <string>

#include "model/pass/binder.h"
#include "model/pass/part.h"
#include "model/pass/sublayer_place.h"

namespace deeppipe {

struct LayerNormKept {
  Tensor normalized;
  Tensor inverse_deviation;
};

class LayerNorm {
 public:
  // No norm, which leaves its input as it is.
  LayerNorm() = default;
  // The norm of a sublayer's input, and that of its output.
  static LayerNorm Before(const SublayerPlace& place, Reach reach = Reach::kStream);
  static LayerNorm After(const SublayerPlace& place);
  // A second norm in a sublayer, which `declared` describes but for its name and shape.
  static LayerNorm Second(const SublayerPlace& place, TensorDeclaration declared);
  // The norm at a stack's end. If the residual scheme has none, this one leaves its input as it is.
  static LayerNorm Final(const ModelSpec& spec, Stack stack, TensorTable& table);

  // The norm that all heads of attention's queries share, or all heads of its keys.
  static LayerNorm OfHeads(const SublayerPlace& place, const std::string& suffix);

  explicit operator bool() const { return gain_.rows > 0; }
  LayerNormKept Bind(Binder& memory) const;

  // These run the fused operation, with this norm added to `args`.
  void Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const;
  void Backward(const Pass& pass, const LayerNormKept& kept, const AddNormBackwardArgs& args) const;
  // What Backward would run.
  AddNormBackwardArgs BackwardArgs(const Pass& pass, const LayerNormKept& kept,
                                   AddNormBackwardArgs args) const;
  // Writes the result of Forward again, as an operand.
  void Repeat(const Pass& pass, const LayerNormKept& kept, const Tensor& operand) const;

 private:
  LayerNorm(const SublayerPlace& place, Reach reach, bool makes_logits);
  LayerNorm(const ModelSpec& spec, std::optional<LayerId> layer, const TensorDeclaration& declared,
            TensorTable& table);

  std::optional<LayerId> observed_;  // Its layer, if it normalises the stream there.
  float epsilon_ = 0;
  Parameter gain_;
  Parameter bias_;
};

}  // namespace deeppipe
