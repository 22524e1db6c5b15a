// Writes the results of attention's backward pass, and sums their rows for the biases' gradients.
#pragma once

#include "runtime/cuda/kernels/attention/attention.cuh"

namespace deeppipe::cuda {

enum Gradient : uint8_t { kDq, kDk, kDv };

class GradientWriter {
 public:
  __device__ GradientWriter(const AttentionBackwardArgs& args, HeadShape head)
      : args_(args), head_(head) {}

  // The panel passes through `outlet`.
  template <Gradient kGradient, typename T>
  __device__ __forceinline__ void Write(const Tile<T>& outlet, const Panel& panel, RowSpan rows) {
    const Tensor& to = kGradient == kDq ? args_.dq : kGradient == kDk ? args_.dk : args_.dv;
    outlet.Emit(panel, OwnFirstCol(head_), to, rows,
                kGradient == kDq ? OwnHead() : OwnKeyHead(head_));
    outlet.AddEmittedRows(OwnFirstCol(head_), rows.length, sums_[kGradient]);
  }

  // Into the window's row of `parts`, if that is given.
  template <Gradient kGradient>
  __device__ __forceinline__ void StoreSums(const Tensor& parts) const {
    const int col = OwnFirstCol(head_) + 2 * Lane();
    if (!Given(parts) || col >= head_.width) return;
    float* pair = At<float>(parts, OwnWindow() / kTile, OwnHead() * head_.width + col);
    pair[0] = sums_[kGradient].x;
    if (col + 1 < head_.width) pair[1] = sums_[kGradient].y;
  }

 private:
  const AttentionBackwardArgs& args_;
  HeadShape head_;
  float2 sums_[3] = {};
};

}  // namespace deeppipe::cuda
