// The flat buffers of gradients and of weights, and views into them. The weights are in the run's
// precision, as the model reads them.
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
  Tensor Exact(const Parameter& parameter) const;  // For one that was declared so.
  Tensor Operand(const Parameter& parameter) const;
  Tensor Gradient(const Parameter& parameter) const;

  // A look-up reads all of the shared embeddings. Unless the flat buffers have them all, it reads
  // this copy, which is otherwise empty.
  std::span<std::byte> lookup_copy() const { return lookup_copy_.span(); }
  // Empty for a look-up that the table lacks.
  std::span<std::byte> LookupGradient(int lookup) const { return lookup_gradients_[lookup].span(); }

  DType precision() const { return precision_; }
  // Elements [first, first + count) of the weights, as the model reads them.
  std::span<std::byte> WeightsAt(int64_t first, int64_t count) const {
    return weights_.span().subspan(first * SizeOf(precision_), count * SizeOf(precision_));
  }
  float* gradients() { return gradients_.As<float>(); }
  const float* gradients() const { return gradients_.As<float>(); }

  // Each rounds the values as the model will read them, and waits until they have arrived.
  void Write(const TensorInfo& tensor, std::span<const float> values);
  void WriteLookupCopy(std::span<const float> values);

 private:
  void Upload(std::byte* to, DType dtype, std::span<const float> values);

  Backend& backend_;
  DType precision_;
  Buffer weights_;
  Buffer gradients_;
  Buffer lookup_copy_;
  std::byte* lookup_weights_ = nullptr;
  std::array<Buffer, std::size(kStacks)> lookup_gradients_;
};

}  // namespace deeppipe
