// Starts a stack's residual stream, by adding each token's embedding to the sinusoids of its
// position.
#pragma once

#include <vector>

#include "model/part.h"

namespace deeppipe {

// The sinusoids of a sentence's first `capacity` places, row by row.
std::vector<float> PositionTable(const ModelSpec& spec);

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
