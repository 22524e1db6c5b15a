// Hands out aligned pieces of one block of memory. An arena without a block only counts the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/tensor.h"

namespace deeppipe {

// cuBLASLt chooses its algorithm by alignment, so every tensor gets the same one.
inline constexpr int64_t kAlignment = 256;

// The code that binds views to an arena also sizes the block, by running on an arena that has none.
class Arena {
 public:
  Arena() = default;  // Counts, and hands out null pointers.
  explicit Arena(std::span<std::byte> block) : block_(block) {}

  std::byte* TakeBytes(int64_t bytes);

  template <typename T>
  T* Take(int64_t count) {
    return reinterpret_cast<T*>(TakeBytes(count * static_cast<int64_t>(sizeof(T))));
  }

  Tensor Take(DType dtype, int rows, int cols) {
    return Tensor::Dense(TakeBytes(int64_t{rows} * cols * SizeOf(dtype)), dtype, rows, cols);
  }

  int64_t used() const { return used_; }

 private:
  std::span<std::byte> block_;
  int64_t used_ = 0;
};

}  // namespace deeppipe
