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

inline int64_t ScratchFloats(const Extents& extents) {
  const int64_t widest = std::max(extents.widest, extents.logits);
  return std::max(kMaxRowSlabs * widest, int64_t{kMaxNormBlocks} * 2 * extents.hidden);
}

// Each of the two compute streams has its own.
inline int64_t WorkspaceBytes(const Extents& extents) {
  return 2 * (kGemmWorkspaceBytes + RoundUp(ScratchFloats(extents) * kFloatBytes, kAlignment));
}

}  // namespace deeppipe::cuda
