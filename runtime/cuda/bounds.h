// The largest sizes that the CUDA kernels accept. This file needs no CUDA header.
#pragma once

namespace deeppipe::cuda {

inline constexpr int kMaxHidden = 8192;  // LayerNorm keeps a row in one block's registers.

// A sum over rows is made in parts, whose number follows from the shape and never from the GPU.
inline constexpr int kMaxRowSlabs = 32;
inline constexpr int kMaxNormBlocks = 256;

}  // namespace deeppipe::cuda
