#include "launch/verdict/kernels/operands.h"

namespace deeppipe::verdict {

Tensor Operands::Input(DType dtype, int rows, int cols, float least) {
  const Tensor tensor = arena_.Take(dtype, rows, cols);
  traffic_bytes_ += tensor.bytes();
  if (cpu_ == nullptr) return tensor;
  std::vector<float> values(tensor.size());
  std::uniform_real_distribution<float> uniform(least, 1);
  std::ranges::generate(values, [&] { return uniform(random_); });
  cpu_->Convert(tensor, Tensor::Dense(values.data(), DType::kF32, rows, cols));
  return tensor;
}

Tensor Operands::Output(DType dtype, int rows, int cols) {
  outputs_.push_back(arena_.Take(dtype, rows, cols));
  traffic_bytes_ += outputs_.back().bytes();
  return outputs_.back();
}

Tensor Operands::Updated(DType dtype, int rows, int cols, float least) {
  outputs_.push_back(Input(dtype, rows, cols, least));
  traffic_bytes_ += outputs_.back().bytes();
  return outputs_.back();
}

}  // namespace deeppipe::verdict
