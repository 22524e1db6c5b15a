// Creates the CPU back end.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/backend.h"

namespace deeppipe {

// Who multiplies matrices. Tests and benchmarks force one; oneDNN still declines what it lacks.
enum class GemmProvider : uint8_t { kByShape, kOwnKernel, kOneDnn };

// `threads` counts the caller's. Work is done when each call returns.
// oneDNN's variable ONEDNN_MAX_CPU_ISA limits the instructions of our own kernels too.
std::unique_ptr<Backend> MakeCpuBackend(int threads, GemmProvider gemm = GemmProvider::kByShape);

}  // namespace deeppipe
