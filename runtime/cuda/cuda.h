// The entry to the CUDA back end. It needs no CUDA header, and exists in every build.
//
// Before the first step, every CUDA graph is recorded and uploaded, which also loads the kernels.
// There is one for each stage, kind of pass and slot of memory. After that a step allocates
// nothing, and the host waits for the GPU only once, for the losses and the gradient's norm.
//
// No kernel uses floating-point atomics, and the order of a sum never depends on timing or on the
// size of the GPU. cuBLASLt's own gradients of biases and of ReLU were slower on an H100 than our
// kernels after a plain product, so it fuses only the forward pass's bias and ReLU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/backend.h"

namespace deeppipe {

struct CudaDevices {
  std::vector<std::string> bus_ids;  // Of the GPUs that this process sees, by ordinal.
  std::string why_none;              // No driver, no GPU, or a build without CUDA.
};
CudaDevices FindCudaDevices();

// Lets a measurement or a test choose among cuBLASLt's algorithms. Training always takes the first.
struct AlgorithmTrial {
  static constexpr int kNone = -1;

  // A place in the heuristic's list, which is read when a product is first made after Prepare. If
  // the list has no such place, our plain kernel computes the product.
  int candidate = 0;
  std::string algorithm;  // Set to the bytes of the one taken, in hexadecimal, or else cleared.
};

struct CudaOptions {
  int ordinal = 0;
  bool graphs = true;
  AlgorithmTrial* trial = nullptr;  // Optional.
};
std::unique_ptr<Backend> MakeCudaBackend(const CudaOptions& options);

}  // namespace deeppipe
