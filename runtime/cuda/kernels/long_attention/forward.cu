// The forward pass of causal attention over long sequences.
#include <cfloat>

#include "runtime/cuda/kernels/long_attention/tiling.cuh"

namespace deeppipe::cuda {
namespace long_attention {
namespace {

// Of a lane's two rows in each strip, over the keys so far.
template <typename Shape>
struct Softmax {
  static constexpr float kToBaseTwo = Shape::kScale * kLog2E;

  float largest[Shape::kStrips][2];    // Of the unscaled scores.
  float sums[Shape::kStrips][2] = {};  // Over the lane's own columns.

  __device__ __forceinline__ Softmax() {
#pragma unroll
    for (auto& pair : largest) pair[0] = pair[1] = -FLT_MAX;
  }

  // Turns scores into weights, and rescales what has been summed to the new maxima.
  __device__ __forceinline__ void Absorb(typename Shape::Scores& scores,
                                         typename Shape::Sums& out) {
    float shrink[Shape::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kStrips; ++i) shrink[i / 2][i % 2] = largest[i / 2][i % 2];
    ForEachElement(scores, [&](int s, int q, int e) {
      largest[s][HalfOf(e)] = fmaxf(largest[s][HalfOf(e)], scores[s][q].at[e]);
    });
#pragma unroll
    for (int i = 0; i < 2 * Shape::kStrips; ++i) {
      float& most = largest[i / 2][i % 2];
      most = OverLanes(kLanesPerRow, most, Larger());
      shrink[i / 2][i % 2] = exp2f((shrink[i / 2][i % 2] - most) * kToBaseTwo);
      sums[i / 2][i % 2] *= shrink[i / 2][i % 2];
    }
    ForEachElement(out, [&](int s, int f, int e) { out[s][f].at[e] *= shrink[s][HalfOf(e)]; });
    ForEachElement(scores, [&](int s, int q, int e) {
      scores[s][q].at[e] = exp2f((scores[s][q].at[e] - largest[s][HalfOf(e)]) * kToBaseTwo);
      sums[s][HalfOf(e)] += scores[s][q].at[e];
    });
  }
};

template <typename Shape>
__device__ __forceinline__ void AttendTile(const AttentionArgs& args, RowSpan sequence,
                                           int offset) {
  const auto head = static_cast<int>(blockIdx.x);
  const int own = offset + Warp() * Shape::kWarpRows;
  Fetch<Shape, Shape::kTileRows>(Shape::Own(0), args.q, sequence, offset, head);
  Softmax<Shape> softmax;
  typename Shape::Sums out = {};
  StreamKeys<Shape>(args, sequence, offset, [&](const Bf16* keys, const Bf16* values, int key) {
    typename Shape::Scores scores = {};
    AddScores<Shape>(scores, Shape::Own(0), keys);
    Mask<Shape, false>(scores, own - key);
    softmax.Absorb(scores, out);
    AddWeighted<Shape>(out, scores, values);
  });
#pragma unroll
  for (int i = 0; i < 2 * Shape::kStrips; ++i) {
    const float sum = OverLanes(kLanesPerRow, softmax.sums[i / 2][i % 2], Plus());
    softmax.sums[i / 2][i % 2] = 1 / sum;
    const int row = own + i / 2 * kTile + RowOfHalf(i % 2);
    if (row >= sequence.length || Lane() % kLanesPerRow != 0) continue;
    *At<float>(args.log_sum, sequence.first + row, head) =
        softmax.largest[i / 2][i % 2] * Shape::kScale + logf(sum);
  }
  ForEachElement(out, [&](int s, int f, int e) { out[s][f].at[e] *= softmax.sums[s][HalfOf(e)]; });
  Emit<Shape>(out, args.out, sequence, own, head);
}

// Late queries see the most keys, so their blocks start first.
template <typename Shape>
__global__ void __launch_bounds__(kThreads) LongAttentionKernel(AttentionArgs args) {
  const auto head = static_cast<int>(blockIdx.x);
  const RowSpan padding = ForTilesIn<Shape>(
      args, FromTheEnd(blockIdx.y, gridDim.y),
      [&](RowSpan sequence, int offset) { AttendTile<Shape>(args, sequence, offset); });
  Clear<Shape>(args.out, padding, head);
  if (Thread() < padding.length) *At<float>(args.log_sum, padding.first + Thread(), head) = 0;
}

template <typename Shape>
void LaunchForward(const Queue& queue, const AttentionArgs& args) {
  Launch(queue, LongAttentionKernel<Shape>, GridOf<Shape>(args, args.heads, Shape::Bytes(1)), args);
}

}  // namespace
}  // namespace long_attention

bool SuitsLongKernels(const AttentionArgs& args) {
  return args.long_sequences && args.causal && args.dropout.threshold == 0 && IsBf16(args.q) &&
         HasLongKernels(args.head_width()) &&
         HaveWholeVectors(args.head_width(), {args.q, args.k, args.v, args.out});
}

// Both tilings keep within the 99 KiB of shared memory that the smaller GPUs have.
void LongAttention(const Queue& queue, const AttentionArgs& args) {
  using long_attention::LaunchForward;
  using long_attention::Tiling;
  (args.head_width() == 64 ? LaunchForward<Tiling<64, 2, 4>>
                           : LaunchForward<Tiling<128, 1, 4>>)(queue, args);
}

}  // namespace deeppipe::cuda
