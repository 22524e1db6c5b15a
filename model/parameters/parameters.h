// The flat buffers of weights and gradients, and views into them.
#pragma once

#include <array>
#include <span>

#include "model/parameters/tensor_table.h"
#include "runtime/backend.h"

namespace deeppipe {

class Parameters {
 public:
  struct Options {
    DType precision = DType::kF32;
    bool gradients = true;
  };
  Parameters(const TensorTable& table, const Options& options, Backend& backend);

  // Bytes for each element of the flat buffers.
  static int64_t BytesPerElement(const Options& options);

  // Each is empty for a parameter that the model lacks.
  Tensor Weight(const Parameter& parameter) const;
  Tensor Operand(const Parameter& parameter) const;
  Tensor Gradient(const Parameter& parameter) const;

  // A look-up reads all of the shared embeddings. Unless the flat buffers have them all, it reads
  // this copy, which is otherwise empty.
  std::span<std::byte> lookup_copy() const { return lookup_copy_.span(); }
  // Empty for a look-up that the table lacks.
  std::span<std::byte> LookupGradient(int lookup) const { return lookup_gradients_[lookup].span(); }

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
  Buffer lookup_copy_;
  std::byte* lookup_weights_ = nullptr;
  std::array<Buffer, std::size(kStacks)> lookup_gradients_;
};

}  // namespace deeppipe
