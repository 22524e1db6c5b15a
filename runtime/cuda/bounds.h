// The largest sizes that the CUDA kernels accept. This file needs no CUDA header.
#pragma once

namespace deeppipe::cuda {

inline constexpr int kMaxHidden = 8192;  // LayerNorm keeps a row in one block's registers.

// The heads for which attention has kernels that suit long sequences.
constexpr bool HasLongKernels(int head_width) { return head_width == 64 || head_width == 128; }

// A sum over rows is made in parts, whose number follows from the shape and never from the GPU.
// The norm's blocks run in one wave on an A100: two on each of the 104 multiprocessors that NCCL
// leaves.
inline constexpr int kMaxNormBlocks = 208;
inline constexpr int kActivationSlabRows = 64;
// The sums whose parts one launch can add up.
inline constexpr int kMaxSumsAtOnce = 32;

}  // namespace deeppipe::cuda
