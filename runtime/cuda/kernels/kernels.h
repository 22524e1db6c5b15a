// Queues our kernels. operations.h defines what each computes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "runtime/cuda/bounds.h"
#include "runtime/operations.h"

namespace deeppipe::cuda {

// A stream, and the memory that its operations share.
struct Queue {
  cudaStream_t stream = nullptr;
  void* gemm_workspace = nullptr;
  float* scratch = nullptr;
  int64_t scratch_floats = 0;

  // Room that lasts for one operation.
  float* Scratch(int64_t floats) const;
};

// result = relu(left right + bias), or result += left right. All are row-major.
struct Product {
  Tensor left;
  bool transpose_left = false;
  Tensor right;
  bool transpose_right = false;
  Tensor result;
  bool accumulate = false;
  Tensor bias;  // Optional, of the result's type.
  bool relu = false;
};
// Without the bias and the ReLU.
void PlainProduct(const Queue& queue, const Product& product);

// y = activation(x + bias)
struct ActivateArgs {
  Tensor x;     // Optional.
  Tensor bias;  // Optional.
  Activation activation = Activation::kNone;
  Tensor y;  // It may be `x`.
};
void Activate(const Queue& queue, const ActivateArgs& args);
// dx *= activation'(kept)
void ActivateBackward(const Queue& queue, const LinearBackwardInputArgs& args);

// sums += the sum of the matrix's rows
void AddRows(const Queue& queue, const Tensor& matrix, float* sums);
// The same without scratch, for a few hundred rows. Columns from `split` on go to `later_sums`.
void AddFewRows(const Queue& queue, const Tensor& matrix, float* sums, int split,
                float* later_sums);

void Attention(const Queue& queue, const AttentionArgs& args);
void AttentionBackward(const Queue& queue, const AttentionBackwardArgs& args);
void AddNorm(const Queue& queue, const AddNormArgs& args);
void AddNormBackward(const Queue& queue, const AddNormBackwardArgs& args);
void Embed(const Queue& queue, const EmbedArgs& args);
void EmbedBackward(const Queue& queue, const EmbedBackwardArgs& args);
void Exponentiate(const Queue& queue, const ExponentiateArgs& args);
void CrossEntropy(const Queue& queue, const CrossEntropyArgs& args);
void TopTokens(const Queue& queue, const TopTokensArgs& args);
void CopyRows(const Queue& queue, const CopyRowsArgs& args);
void SumSquares(const Queue& queue, const SumSquaresArgs& args);
void AdamW(const Queue& queue, const AdamWArgs& args);
void Convert(const Queue& queue, const Tensor& to, const Tensor& from);
void Add(const Queue& queue, float* sum, const float* addend, int64_t count);

}  // namespace deeppipe::cuda
