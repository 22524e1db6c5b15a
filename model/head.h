// The vocabulary head, which projects the last stack's output to the vocabulary and computes the
// loss.
#pragma once

#include "model/parameters/layer_norm.h"
#include "model/part.h"

namespace deeppipe {

// Logits are too large to keep. So in training F keeps only the head's input, and B computes the
// losses and both gradients, a block of rows at a time. Evaluation computes the losses in F. Either
// way they are left in the scratch. Decoding gets each row's likeliest tokens instead.
class Head : public Part {
 public:
  Head(const ModelSpec& spec, TensorTable& table);

  int64_t KeptBytes(Mode mode) const override;
  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;

 private:
  struct Kept {
    Tensor input;  // Operand.
    LayerNormKept norm;
  };
  Kept Bind(Binder& memory) const;
  // With `d_input`, also the gradients.
  void ComputeLosses(const Pass& pass, const Tensor& input, const Tensor& d_input) const;
  void ChooseTokens(const Pass& pass, const Tensor& input) const;

  const ModelSpec& spec_;
  LayerNorm norm_;
  Parameter embeddings_;
};

}  // namespace deeppipe
