// Finds the named tensors in a stretch of the flat buffers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "model/parameters/tensor_table.h"

namespace deeppipe {

// Elements [first, first + count) of a whole tensor.
struct TensorSlice {
  const TensorInfo* tensor = nullptr;
  int64_t first = 0;
  int64_t count = 0;

  int64_t flat() const { return tensor->first + first - tensor->offset; }
};

// Large tensors come in several slices, so that a small buffer can stage any of them.
inline constexpr int64_t kMaxSliceElements = int64_t{1} << 20;

inline std::vector<TensorSlice> SlicesIn(const TensorTable& table, int64_t first, int64_t size) {
  std::vector<TensorSlice> slices;
  for (const TensorInfo& tensor : table.tensors()) {
    const int64_t end = std::min(tensor.size(), first + size - tensor.first);
    for (int64_t at = std::max<int64_t>(0, first - tensor.first); at < end;
         at += kMaxSliceElements) {
      slices.push_back({&tensor, tensor.offset + at, std::min(kMaxSliceElements, end - at)});
    }
  }
  return slices;
}

}  // namespace deeppipe
