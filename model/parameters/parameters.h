// The flat buffers of weights and gradients, and views into them.
#pragma once

#include <span>
#include <vector>

#include "model/parameters/tensor_table.h"
#include "runtime/backend.h"

namespace deeppipe {

class Parameters {
 public:
  struct Options {
    DType precision = DType::kF32;
    bool gradients = true;
    int shared_uses = 0;  // Of the shared embeddings, in the whole model.
  };
  Parameters(const TensorTable& table, const Options& options, Backend& backend);

  // Bytes for each element of a flat buffer, without the shared embeddings' further gradients.
  static int64_t BytesPerElement(const Options& options);

  // Each is empty for a parameter that the model lacks.
  Tensor Weight(const Parameter& parameter) const;
  Tensor Operand(const Parameter& parameter) const;
  Tensor Gradient(const Parameter& parameter) const;

  int shared_uses() const { return 1 + static_cast<int>(further_shared_gradients_.size()); }
  float* weights() { return weights_.As<float>(); }
  float* gradients() { return gradients_.As<float>(); }
  const float* weights() const { return weights_.As<float>(); }
  const float* gradients() const { return gradients_.As<float>(); }
  // Null in fp32, where the weights are their own operands.
  std::byte* bf16_weights() { return bf16_weights_.data(); }

  // Renews the operands of elements [first, first + count), after their weights were written.
  void Refresh(int64_t first, int64_t count);

 private:
  Backend& backend_;
  Buffer weights_;
  Buffer bf16_weights_;
  Buffer gradients_;
  std::vector<Buffer> further_shared_gradients_;  // For uses from 1.
};

}  // namespace deeppipe
