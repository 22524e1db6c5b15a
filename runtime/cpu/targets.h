// The instruction sets that kernels are compiled for. Include this before any Highway header.
#pragma once

#include <cstdint>

#include "runtime/tensor.h"

// Each has vectors of a size known at compile time. The last two are Highway's portable fallback.
// AVX3_DL stands for AVX-512 with bf16: it is enabled where the processor has both, but no AMX.
#define HWY_WANT_AVX3_DL
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

namespace deeppipe::cpu {

// The floats in the widest vector. Scratch memory is laid out for it on every target.
inline constexpr int kMaxLanes = 16;

// The room for a row's dropout draws, which come a vector of counters at a time.
constexpr int64_t DrawsPerRow(int cols) { return RoundUp(cols, int64_t{4} * kMaxLanes); }

}  // namespace deeppipe::cpu
