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
  const int64_t norm = int64_t{3} * std::min(extents.rows, kMaxNormBlocks) * extents.hidden;
  const int64_t attention = int64_t{3} * WindowsIn(extents.rows) * extents.hidden;
  const int64_t activation = CeilDiv(extents.rows, kActivationSlabRows) * extents.widest;
  return RoundUp((2 * norm + attention + activation) * kFloatBytes, kAlignment) +
         kMaxSumsAtOnce * kAlignment;
}

// Room for each query head's part of the gradients of the keys and values that its group shares.
inline int64_t HeadPartsBytes(const Extents& extents) {
  if (!extents.long_grouped_heads || extents.precision != DType::kBf16) return 0;
  return 2 * RoundUp(int64_t{extents.rows} * extents.hidden * kFloatBytes, kAlignment);
}

// Each of the two compute streams has its own workspace for products.
inline int64_t WorkspaceBytes(const Extents& extents) {
  return 2 * kGemmWorkspaceBytes + HeadPartsBytes(extents) + PartialSumBytes(extents);
}

}  // namespace deeppipe::cuda
