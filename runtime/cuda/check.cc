#include "runtime/cuda/check.h"

#include <fmt/format.h>

#include <stdexcept>

namespace deeppipe::cuda {

void Check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      fmt::format("CUDA failed while {}: {}", what, cudaGetErrorString(status)));
}

}  // namespace deeppipe::cuda
