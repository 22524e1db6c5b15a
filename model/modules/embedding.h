// Starts a stack's residual stream with each token's embedding. Unless positions are rotary, it
// adds their sinusoids.
#pragma once

#include "model/pass/part.h"

namespace deeppipe {

class Embedding : public Part {
 public:
  Embedding(const ModelSpec& spec, Stack stack, TensorTable& table);

  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;

 private:
  const ModelSpec& spec_;
  Stack stack_;
  float scale_;
  Parameter embeddings_;
};

}  // namespace deeppipe
