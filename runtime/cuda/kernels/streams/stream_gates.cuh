// One row's gates for its streams, and their backward pass, worked out by a warp.
//
// kMost is a power of two, and at least the number of streams. Each run of that many lanes does the
// same work, in which a lane has one stream's two gates, and that stream's row of the mix.
#pragma once

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {

// Step 0 is the softmax. After it, odd steps divide the columns and even ones the rows.
inline constexpr int kSinkhornSteps = 2 * kSinkhornRounds;

template <int kMost>
class WarpGates {
 public:
  // A warp past the last row must still take part, and is given a row that exists.
  __device__ __forceinline__ WarpGates(const StreamGates& gates, int row, float inverse_rms)
      : gates_(gates), logits_(At<float>(gates.logits, row)), inverse_rms_(inverse_rms) {}

  __device__ __forceinline__ int stream() const { return Lane() % kMost; }
  __device__ __forceinline__ bool exists() const { return stream() < gates_.streams; }
  __device__ __forceinline__ bool Has(int i) const { return exists() && i < gates_.streams; }
  __device__ __forceinline__ int Gate(int part) const { return part * gates_.streams + stream(); }
  __device__ __forceinline__ float Logit(int gate) const { return logits_[gate]; }

  // Of the gate that reads, or that writes.
  __device__ __forceinline__ float Sigmoid(int part) const {
    return exists() && part < gates_.parts ? 1 / (1 + expf(-Argument(part, Gate(part)))) : 0.0F;
  }

  // `sums`, if it is not null, receives kSinkhornSteps * kMost floats for BalanceBackward.
  __device__ __forceinline__ void Balance(float* sums) {
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      mix[i] = Has(i) ? Argument(2, gates_.Mix(stream(), i)) : -INFINITY;
      largest = fmaxf(largest, mix[i]);
    }
#pragma unroll
    for (int i = 0; i < kMost; ++i) mix[i] = Has(i) ? expf(mix[i] - largest) : 0.0F;
    DivideRow();
#pragma unroll
    for (int i = 0; i < kMost; ++i) mix[i] = (softmax_[i] = mix[i]) + (Has(i) ? kGateFloor : 0.0F);
#pragma unroll 1
    for (int step = 1; step < kSinkhornSteps; ++step) {
      const float sum = step % 2 == 0 ? DivideRow() : DivideColumns();
      if (sums != nullptr && Lane() < kMost) sums[step * kMost + Lane()] = sum;
    }
    __syncwarp();
  }

  // Turns the gradient of this lane's row of the mix into that of its arguments. It undoes each
  // step, which spares keeping the mix after each.
  __device__ __forceinline__ void BalanceBackward(const float* sums, float (&d)[kMost]) {
#pragma unroll 1
    for (int step = kSinkhornSteps - 1; step > 0; --step) {
      const bool columns = step % 2 != 0;
      float row_dot = 0;
#pragma unroll
      for (int i = 0; i < kMost; ++i) row_dot += d[i] * mix[i];
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        const float dot = columns ? OverLanes(kMost, d[i] * mix[i], Plus()) : row_dot;
        const float sum = sums[step * kMost + (columns ? i : stream())];
        d[i] = Has(i) ? (d[i] - dot) / sum : 0.0F;
        mix[i] *= sum;
      }
    }
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kMost; ++i) dot += d[i] * softmax_[i];
#pragma unroll
    for (int i = 0; i < kMost; ++i) d[i] = softmax_[i] * (d[i] - dot);
  }

  float mix[kMost];

 private:
  __device__ __forceinline__ float Argument(int part, int gate) const {
    return *At<float>(gates_.scales, 0, part) * inverse_rms_ * logits_[gate] +
           *At<float>(gates_.biases, 0, gate);
  }

  // Each returns the sum of the lane's own line, which is 1 for a line that does not exist.
  __device__ __forceinline__ float DivideRow() {
    float sum = exists() ? 0.0F : 1.0F;
#pragma unroll
    for (const float value : mix) sum += value;
    const float inverse = 1 / sum;
#pragma unroll
    for (float& value : mix) value *= inverse;
    return sum;
  }
  __device__ __forceinline__ float DivideColumns() {
    float own = 1;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const float sum = OverLanes(kMost, mix[i], Plus()) + (i < gates_.streams ? 0.0F : 1.0F);
      mix[i] /= sum;
      if (i == stream()) own = sum;
    }
    return own;
  }

  const StreamGates& gates_;
  const float* logits_;
  float inverse_rms_;
  float softmax_[kMost];
};

}  // namespace deeppipe::cuda
