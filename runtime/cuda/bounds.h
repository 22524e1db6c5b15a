// The largest sizes that the CUDA kernels accept. This file needs no CUDA header.
#pragma once

#include <algorithm>
#include <cstdint>

namespace deeppipe::cuda {

inline constexpr int kMaxHidden = 8192;  // LayerNorm keeps a row in one block's registers.

// The heads for which attention has kernels that suit long sequences.
constexpr bool HasLongKernels(int head_width) { return head_width == 64 || head_width == 128; }

// The blocks of those kernels that share a tile of a slice's queries, by dividing its keys.
// Together they are at least two for each multiprocessor of an A100, unless that would leave each
// few keys.
constexpr int KeyParts(int queries, int keys, int width) {
  constexpr int64_t kTileElements = 8192;
  constexpr int64_t kBlocks = 208;
  constexpr int kLeastKeys = 256;
  const int64_t wanted = 1 + (kBlocks * kTileElements - 1) / (int64_t{queries} * width);
  return static_cast<int>(std::min<int64_t>(wanted, std::max(1, keys / kLeastKeys)));
}

// Muon takes matrices whose shorter side is at most this many at a time, with products of our own.
// One by one, a deep model's would cost more in launches than in arithmetic.
inline constexpr int kMostBatchedSide = 256;

// A sum over rows is made in parts, whose number follows from the shape and never from the GPU.
// The norm's blocks run in one wave on an A100: two on each of the 104 multiprocessors that NCCL
// leaves.
inline constexpr int kMaxNormBlocks = 208;
inline constexpr int kActivationSlabRows = 64;
// The sums whose parts one launch can add up.
inline constexpr int kMaxSumsAtOnce = 32;

}  // namespace deeppipe::cuda
