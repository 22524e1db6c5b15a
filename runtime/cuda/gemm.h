// Matrix products through cuBLASLt.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cuda/cuda.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/tensor.h"

namespace deeppipe::cuda {

// Sums are fp32, and fp32 operands are never shortened to TF32. The algorithm follows from shapes,
// types and alignment, never from timing.
class Gemm {
 public:
  explicit Gemm(bool warns) : warns_(warns) {}
  virtual ~Gemm() = default;

  // Queues nothing and returns false if cuBLASLt cannot fuse this bias and ReLU.
  virtual bool TryMultiply(const Queue& queue, const Product& product) = 0;
  // For a product without them.
  void Multiply(const Queue& queue, const Product& product);

 private:
  bool warns_;  // Of the next product that our slow kernel computes.
};

// Loads cuBLASLt. Its heuristic is told to aim at `multiprocessors`. `trial` may be null.
std::unique_ptr<Gemm> MakeGemm(int multiprocessors, AlgorithmTrial* trial);

}  // namespace deeppipe::cuda
