// Lays the tensors of one measured operation out in a block of memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "runtime/arena.h"
#include "runtime/backend.h"

namespace deeppipe::verdict {

// The same calls give the same layout in any block. In no block, they only count.
class Operands {
 public:
  // Given `cpu`, whose memory the block then is, it also fills the tensors.
  explicit Operands(std::span<std::byte> block = {}, Backend* cpu = nullptr)
      : arena_(block), cpu_(cpu) {}

  // Random values from `least` to 1.
  Tensor Input(DType dtype, int rows, int cols, float least = -1);
  Tensor Output(DType dtype, int rows, int cols);
  // An input that is also an output.
  Tensor Updated(DType dtype, int rows, int cols, float least = -1);
  // One that the operation need not touch.
  Tensor Spare(DType dtype, int rows, int cols) { return arena_.Take(dtype, rows, cols); }

  template <typename T>
  const T* Put(const std::vector<T>& values) {
    T* to = arena_.Take<T>(std::ssize(values));
    if (cpu_ != nullptr) std::ranges::copy(values, to);
    return to;
  }

  // For inputs that another operation must have computed.
  void Compute(FunctionRef<void(Backend&)> operation) const {
    if (cpu_ != nullptr) operation(*cpu_);
  }

  int64_t block_bytes() const { return arena_.used(); }
  // The least that the operation must read and write.
  int64_t traffic_bytes() const { return traffic_bytes_; }
  const std::vector<Tensor>& outputs() const { return outputs_; }

 private:
  Arena arena_;
  Backend* cpu_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc*)
  int64_t traffic_bytes_ = 0;
  std::vector<Tensor> outputs_;
};

using Operation = std::function<void(Backend&)>;

struct Case {
  std::string name;
  double flops = 0;
  std::function<Operation(Operands&)> bind;
};

}  // namespace deeppipe::verdict
