// Queues our kernels. operations.h defines what each computes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/cuda/bounds.h"
#include "runtime/function_ref.h"
#include "runtime/muon.h"
#include "runtime/operations.h"
#include "runtime/streams.h"

namespace deeppipe::cuda {

class RowSums;

// A stream, and the memory that its kernels share.
struct Queue {
  cudaStream_t stream = nullptr;
  void* gemm_workspace = nullptr;
  std::span<std::byte> head_parts;  // Of HeadPartsBytes. Only the main stream has it.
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
void ActivateBackward(const Queue& queue, const LinearBackwardInputArgs& args, RowSums& sums);

// sum += the rows of an operand of any stride, if `sum` is given.
void AddRows(const Queue& queue, const Tensor& operand, const Tensor& sum, RowSums& sums);

// sum += the rows of `parts`, which is dense.
struct PartialSum {
  float* sum;
  const float* parts;
  int rows;
  int cols;
};
// Up to kMaxSumsAtOnce different sums, in one launch.
void AddParts(const Queue& queue, std::span<const PartialSum> sums);

void Attention(const Queue& queue, const AttentionArgs& args);
void AttentionBackward(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums);
// Adds the rows of the three gradients into their biases', for a kernel that does not.
void AddBiasGradients(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums);
// Attention over long sequences, with arguments that suit these kernels.
bool SuitsLongKernels(const AttentionArgs& args);
bool SuitsLongKernels(const AttentionBackwardArgs& args);
void LongAttention(const Queue& queue, const AttentionArgs& args);
void LongAttentionBackward(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums);
void JoinKeys(const Queue& queue, const JoinKeysArgs& args);
void Rotate(const Queue& queue, const RotateArgs& args);
void SwiGlu(const Queue& queue, const SwiGluArgs& args);
void AddNorm(const Queue& queue, const AddNormArgs& args);
void AddNormBackward(const Queue& queue, const AddNormBackwardArgs& args, RowSums& sums);
void ApplyGain(const Queue& queue, const ApplyGainArgs& args);
void ReadStreams(const Queue& queue, const ReadStreamsArgs& args);
void WriteStreams(const Queue& queue, const WriteStreamsArgs& args);
void WriteStreamsBackward(const Queue& queue, const WriteStreamsBackwardArgs& args);
void ReadStreamsBackward(const Queue& queue, const ReadStreamsBackwardArgs& args);
void MixSources(const Queue& queue, const MixSourcesArgs& args);
void MixSourcesBackward(const Queue& queue, const MixSourcesBackwardArgs& args);
void Embed(const Queue& queue, const EmbedArgs& args);
void EmbedBackward(const Queue& queue, const EmbedBackwardArgs& args);
void Exponentiate(const Queue& queue, const ExponentiateArgs& args);
void CrossEntropy(const Queue& queue, const CrossEntropyArgs& args);
void TopTokens(const Queue& queue, const TopTokensArgs& args);
void CopyRows(const Queue& queue, const CopyRowsArgs& args);
void SumSquares(const Queue& queue, const SumSquaresArgs& args);
void AdamW(const Queue& queue, const AdamWArgs& args);
// `multiply` is given the products of large matrices.
void Muon(const Queue& queue, const MuonArgs& args, FunctionRef<void(const Product&)> multiply);
void AddInOrder(const Queue& queue, const AddInOrderArgs& args);
void Convert(const Queue& queue, const Tensor& to, const Tensor& from);
void Add(const Queue& queue, float* sum, const float* addend, int64_t count);

}  // namespace deeppipe::cuda
