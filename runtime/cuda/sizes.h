// How much working memory the CUDA back end needs. The planner can read this without a GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/arena.h"
#include "runtime/backend.h"
#include "runtime/cuda/bounds.h"
#include "runtime/error.h"

namespace deeppipe::cuda {

// The size that NVIDIA advises for Hopper. The choice of algorithm depends on it, so it is fixed.
inline constexpr int64_t kGemmWorkspaceBytes = int64_t{32} << 20;

inline void CheckExtents(const Extents& extents) {
  if (extents.hidden <= kMaxHidden) return;
  throw UserError("model.hidden is {}, and on a GPU it may be at most {}", extents.hidden,
                  kMaxHidden);
}

// Each block of rows reads and writes the gradient of the head's weights, which only a large block
// repays. A micro-batch is cut into blocks of about one size.
inline int LogitRows(const Extents& extents) {
  constexpr int kLeastRows = 2048;
  constexpr int kRowMultiple = 128;
  const int64_t rows = CeilDiv(extents.rows, std::max(1, extents.rows / kLeastRows));
  return std::min(extents.rows, static_cast<int>(RoundUp(rows, kRowMultiple)));
}

// Room for the parts of the sums over rows that two sublayers make.
inline int64_t PartialSumBytes(const Extents& extents) {
  const int64_t norm = int64_t{3} * std::min(extents.rows, kMaxNormBlocks) *
                       std::max(extents.hidden, extents.attended());
  const int64_t attention = int64_t{3} * WindowsIn(extents.rows) * extents.attended();
  const int64_t activation = CeilDiv(extents.rows, kActivationSlabRows) * extents.widest;
  return RoundUp((2 * norm + attention + activation) * kFloatBytes, kAlignment) +
         kMaxSumsAtOnce * kAlignment;
}

// Room for long attention's parts. Those are each query head's gradients of the keys and values
// that its group shares, or else a slice's results for each part of its keys.
inline int64_t HeadPartsBytes(const Extents& extents) {
  if (extents.precision != DType::kBf16) return 0;
  const auto floats = [](int64_t rows, int cols) {
    return RoundUp(rows * cols * kFloatBytes, kAlignment);
  };
  const int parts = KeyParts(extents.rows, extents.key_rows(), extents.attended());
  const int rows = extents.window_slices > 1 && parts > 1 ? parts * extents.rows : 0;
  return std::max(
      extents.long_grouped_heads ? 2 * floats(extents.key_rows(), extents.attended()) : 0,
      floats(rows, extents.attended()) + floats(rows, extents.heads));
}

// Each of the two compute streams has its own workspace for products.
inline int64_t WorkspaceBytes(const Extents& extents) {
  return 2 * kGemmWorkspaceBytes + HeadPartsBytes(extents) + PartialSumBytes(extents);
}

}  // namespace deeppipe::cuda
