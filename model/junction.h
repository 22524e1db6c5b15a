// Joins the two stacks. It turns the encoder's output into the memory that every decoder layer
// attends to.
#pragma once

#include "model/modules/layer_norm.h"
#include "model/pass/part.h"

namespace deeppipe {

class Junction : public Part {
 public:
  Junction(const ModelSpec& spec, TensorTable& table);

  int64_t KeptBytes(Mode mode) const override;
  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;

 private:
  const ModelSpec& spec_;
  LayerNorm norm_;
};

}  // namespace deeppipe
