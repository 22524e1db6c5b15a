// The forward pass of causal attention over long sequences. The keys may lie in a cache.
#include <cfloat>
#include <type_traits>

#include "runtime/arena.h"
#include "runtime/cuda/kernels/long_attention/tiling.cuh"

namespace deeppipe::cuda {
namespace long_attention {
namespace {

// The blocks that the registers must leave room for on a multiprocessor.
template <typename Shape>
constexpr int kBlocksAtOnce = kTightRegisters&& Shape::kWidth == 64 ? 3 : 2;

// Wide heads keep their queries in registers. In shared memory, they would leave room for only one
// block on an A100's multiprocessor.
template <typename Shape>
constexpr bool kHoldsQueries = Shape::kWidth == 128;

template <typename Shape>
struct HeldRows {
  uint4 squares[Shape::kStrips][Shape::kWidth / kTile];

  __device__ __forceinline__ uint4 At(int strip, int col) const {
    return squares[strip][col / kTile];
  }
};

// Queries that will be held pass through the second stage, before any keys need it.
template <typename Shape>
__device__ __forceinline__ auto LoadQueries(const Tensor& q, RowSpan sequence, int offset) {
  static_assert(!kHoldsQueries<Shape> || Shape::kTileRows <= 2 * Shape::kStageRows);
  Bf16* tile = kHoldsQueries<Shape> ? Shape::Stage(1, 0) : Shape::Own(0);
  Fetch<Shape, Shape::kTileRows>(tile, q, sequence, offset, static_cast<int>(blockIdx.x));
  const SharedRows<Shape> shared = {tile};
  if constexpr (kHoldsQueries<Shape>) {
    AwaitStage();
    HeldRows<Shape> held;
#pragma unroll
    for (int i = 0; i < Shape::kStrips * Shape::kWidth / kTile; ++i) {
      const int strip = i % Shape::kStrips;
      held.squares[strip][i / Shape::kStrips] = shared.At(strip, i / Shape::kStrips * kTile);
    }
    return held;
  } else {
    return shared;
  }
}

// Of a lane's two rows in each strip, over the keys so far.
template <typename Shape>
struct Softmax {
  static constexpr float kToBaseTwo = Shape::kScale * kLog2E;

  float largest[Shape::kStrips][2];    // Of the scaled scores, to the base 2.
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
    for (int i = 0; i < 2 * Shape::kStrips; ++i) {
      float& most = largest[i / 2][i % 2];
      const float before = most;
      float own = scores[i / 2][0].at[i % 2 * 2];
      ForEachElement(scores, [&](int s, int q, int e) {
        if (s == i / 2 && HalfOf(e) == i % 2) own = fmaxf(own, scores[s][q].at[e]);
      });
      most = fmaxf(most, kToBaseTwo * OverLanes(kLanesPerRow, own, Larger()));
      shrink[i / 2][i % 2] = Exp2(before - most);
      sums[i / 2][i % 2] *= shrink[i / 2][i % 2];
    }
    ForEachElement(out, [&](int s, int f, int e) { out[s][f].at[e] *= shrink[s][HalfOf(e)]; });
    ForEachElement(scores, [&](int s, int q, int e) {
      scores[s][q].at[e] = Exp2(fmaf(scores[s][q].at[e], kToBaseTwo, -largest[s][HalfOf(e)]));
      sums[s][HalfOf(e)] += scores[s][q].at[e];
    });
  }
};

template <typename Shape>
__device__ __forceinline__ void AttendTile(const AttentionArgs& args, int index, int offset) {
  KeyStream<Shape> stream(args, index, offset);
  const auto queries = LoadQueries<Shape>(args.q, args.queries[index], offset);
  Softmax<Shape> softmax;
  typename Shape::Sums out = {};
  stream.ForEachStage([&](const Bf16* keys, const Bf16* values, int lead) {
    typename Shape::Scores scores = {};
    AddScores<Shape>(scores, queries, keys);
    Mask<Shape, false>(scores, lead);
    softmax.Absorb(scores, out);
    AddWeighted<Shape>(out, scores, values);
  });
  const RowSpan sequence =
      Shape::kSliced ? InOwnPart(args, args.queries[index]) : args.queries[index];
  const auto head = static_cast<int>(blockIdx.x);
  const int own = offset + Warp() * Shape::kWarpRows;
#pragma unroll
  for (int i = 0; i < 2 * Shape::kStrips; ++i) {
    const float sum = OverLanes(kLanesPerRow, softmax.sums[i / 2][i % 2], Plus());
    // A query may see none of a part's keys.
    softmax.sums[i / 2][i % 2] = Shape::kSliced && sum == 0 ? 0 : 1 / sum;
    const int row = own + i / 2 * kTile + RowOfHalf(i % 2);
    if (row >= sequence.length || Lane() % kLanesPerRow != 0) continue;
    *At<float>(args.log_sum, sequence.first + row, head) =
        softmax.largest[i / 2][i % 2] * (1 / kLog2E) + logf(sum);
  }
  ForEachElement(out, [&](int s, int f, int e) { out[s][f].at[e] *= softmax.sums[s][HalfOf(e)]; });
  Emit<Shape, std::conditional_t<Shape::kSliced, float, Bf16>>(out, args.out, sequence, own, head);
}

// Late queries see the most keys, so their blocks start first. For a slice, `out` and `log_sum` are
// tensors of parts, in fp32.
template <typename Shape>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Shape>)
    LongAttentionKernel(AttentionArgs args) {
  const auto head = static_cast<int>(blockIdx.x);
  const RowSpan padding =
      ForTilesIn<Shape>(args, FromTheEnd(blockIdx.y, gridDim.y),
                        [&](int index, int offset) { AttendTile<Shape>(args, index, offset); });
  if constexpr (Shape::kSliced) return;
  Clear<Shape>(args.out, padding, head);
  if (Thread() < padding.length) *At<float>(args.log_sum, padding.first + Thread(), head) = 0;
}

struct JoinArgs : AttentionArgs {
  Tensor out_parts;
  Tensor log_sum_parts;
};

// Weighs each part's output by its share of the softmax's denominator.
__global__ void __launch_bounds__(kBlock) JoinOutputsKernel(JoinArgs args) {
  const Group own = OwnGroup(args.out);
  if (own.count <= 0) return;
  const int width = args.q.cols / args.heads;
  const int head = own.col / width;
  Floats out = {};
  float log_sum = 0;
  if (own.row < UsedRows(args)) {
    float largest = -FLT_MAX;
    for (int row = own.row; row < args.out_parts.rows; row += args.q.rows) {
      largest = fmaxf(largest, *At<float>(args.log_sum_parts, row, head));
    }
    float sum = 0;
    for (int row = own.row; row < args.out_parts.rows; row += args.q.rows) {
      const float weight = expf(*At<float>(args.log_sum_parts, row, head) - largest);
      const Floats part = Load<float>(args.out_parts, InRow(own, row));
      for (int i = 0; i < kGroup; ++i) out.at[i] += weight * part.at[i];
      sum += weight;
    }
    for (float& value : out.at) value /= sum;
    log_sum = largest + logf(sum);
  }
  Store<Bf16>(args.out, own, out);
  if (own.col % width == 0) *At<float>(args.log_sum, own.row, head) = log_sum;
}

template <typename Shape>
void LaunchForward(const Queue& queue, const AttentionArgs& args) {
  constexpr size_t kBytes = Shape::Bytes(kHoldsQueries<Shape> ? 0 : 1);
  // A multiprocessor has 164 KiB on an A100 and 228 on an H100, and keeps 1 KiB for each block.
  static_assert(2 * (kBytes + 1024) <= 164 << 10 && 3 * (kBytes + 1024) <= 228 << 10);
  const int parts = PartsOf(args);
  const Grid grid = GridOf<Shape>(args.q.rows, args.heads, kBytes, parts);
  if (parts == 1) return Launch(queue, LongAttentionKernel<Shape>, grid, args);
  Arena arena(queue.head_parts);
  AttentionArgs in_parts = args;
  in_parts.out = arena.Take(DType::kF32, parts * args.q.rows, args.q.cols);
  in_parts.log_sum = arena.Take(DType::kF32, parts * args.q.rows, args.heads);
  Launch(queue, LongAttentionKernel<Sliced<Shape>>, grid, in_parts);
  Launch(queue, JoinOutputsKernel, GridOver(args.out),
         JoinArgs{args, in_parts.out, in_parts.log_sum});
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
