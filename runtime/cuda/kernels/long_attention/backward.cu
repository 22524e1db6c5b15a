// The backward pass of causal attention over long sequences. One kernel finds the gradient of the
// queries, and another those of the keys and values. Both recompute the weights, so every gradient
// has one writer and one order of sums.
#include "runtime/cuda/kernels/long_attention/tiling.cuh"

namespace deeppipe::cuda {
namespace long_attention {
namespace {

// What the softmax's gradient needs of a query.
struct QueryTerms {
  float log_sum;  // To the base 2.
  float delta;    // d_out . out
};

// Turns a score into its weight, and the weight's gradient into the score's.
template <typename Shape>
__device__ __forceinline__ void Differentiate(QueryTerms terms, float& score, float& gradient) {
  score = exp2f(score * (Shape::kScale * kLog2E) - terms.log_sum);
  gradient = Shape::kScale * score * (gradient - terms.delta);
}

// The four lanes of a row share its columns. They leave `delta` in `spare` for the second kernel.
template <typename Shape>
__device__ __forceinline__ QueryTerms FindTerms(const AttentionBackwardArgs& args, RowSpan sequence,
                                                int query) {
  const auto head = static_cast<int>(blockIdx.x);
  const int row = sequence.first + Min(query, sequence.length - 1);
  float sum = 0;
#pragma unroll 1
  for (int col = Lane() % kLanesPerRow * kGroup; col < Shape::kWidth;
       col += kLanesPerRow * kGroup) {
    const auto load = [&](const Tensor& from) {
      const uint4 words =
          *reinterpret_cast<const uint4*>(At<Bf16>(from, row, head * Shape::kWidth + col));
      return Widen(Packed<Bf16>{{words.x, words.y, words.z, words.w}});
    };
    const Floats out = load(args.forward.out);
    const Floats d_out = load(args.d_out);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sum += out.at[i] * d_out.at[i];
  }
  sum = OverLanes(kLanesPerRow, sum, Plus());
  if (query < sequence.length && Lane() % kLanesPerRow == 0)
    *At<float>(args.spare, row, head) = sum;
  return {*At<float>(args.forward.log_sum, row, head) * kLog2E, sum};
}

template <typename Shape>
__device__ __forceinline__ void QueryTile(const AttentionBackwardArgs& args, RowSpan sequence,
                                          int offset) {
  const auto head = static_cast<int>(blockIdx.x);
  const int own = offset + Warp() * Shape::kWarpRows;
  Fetch<Shape, Shape::kTileRows>(Shape::Own(0), args.forward.q, sequence, offset, head);
  Fetch<Shape, Shape::kTileRows>(Shape::Own(1), args.d_out, sequence, offset, head);
  QueryTerms terms[Shape::kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kStrips; ++i) {
    terms[i / 2][i % 2] = FindTerms<Shape>(args, sequence, own + i / 2 * kTile + RowOfHalf(i % 2));
  }
  typename Shape::Sums dq = {};
  StreamKeys<Shape>(
      args.forward, sequence, offset, [&](const Bf16* keys, const Bf16* values, int key) {
        typename Shape::Scores scores = {};
        typename Shape::Scores gradients = {};
        AddScores<Shape>(scores, Shape::Own(0), keys);
        AddScores<Shape>(gradients, Shape::Own(1), values);
        Mask<Shape, false>(scores, own - key);
        ForEachElement(scores, [&](int s, int q, int e) {
          Differentiate<Shape>(terms[s][HalfOf(e)], scores[s][q].at[e], gradients[s][q].at[e]);
        });
        AddWeighted<Shape>(dq, gradients, keys);
      });
  Emit<Shape>(dq, args.dq, sequence, own, head);
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads) LongQueriesKernel(AttentionBackwardArgs args) {
  const RowSpan padding = ForTilesIn<Shape>(
      args.forward, FromTheEnd(blockIdx.y, gridDim.y),
      [&](RowSpan sequence, int offset) { QueryTile<Shape>(args, sequence, offset); });
  Clear<Shape>(args.dq, padding, static_cast<int>(blockIdx.x));
}

// The terms of both stages' queries follow the tensors in shared memory.
template <typename Shape>
__device__ __forceinline__ QueryTerms* StageTerms(int turn) {
  return reinterpret_cast<QueryTerms*>(Shape::Own(2)) + turn % 2 * Shape::kStageRows;
}

// Starts to load a stage of queries, and returns the terms of the thread's own. A query after the
// sequence's end is all zeros, and so adds nothing.
template <typename Shape>
__device__ __forceinline__ QueryTerms FetchQueries(const AttentionBackwardArgs& args,
                                                   RowSpan sequence, int turn, int query,
                                                   int head) {
  Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 0), args.forward.q, sequence, query, head);
  Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 1), args.d_out, sequence, query, head);
  if (Thread() >= Min(Shape::kStageRows, sequence.length - query)) return {};
  const int row = sequence.first + query + Thread();
  return {*At<float>(args.forward.log_sum, row, head), *At<float>(args.spare, row, head)};
}

// The stages go through the queries that see the tile, for each head of the group in turn.
template <typename Shape>
__device__ __forceinline__ void KeyTile(const AttentionBackwardArgs& args, RowSpan sequence,
                                        int offset) {
  const auto key_head = static_cast<int>(blockIdx.x);
  const int group = args.forward.heads / static_cast<int>(gridDim.x);
  const int own = offset + Warp() * Shape::kWarpRows;
  Fetch<Shape, Shape::kTileRows>(Shape::Own(0), args.forward.k, sequence, offset, key_head);
  Fetch<Shape, Shape::kTileRows>(Shape::Own(1), args.forward.v, sequence, offset, key_head);
  typename Shape::Sums dk = {};
  typename Shape::Sums dv = {};
  int head = key_head * group;
  int next = offset;
  QueryTerms arriving = FetchQueries<Shape>(args, sequence, 0, next, head);
#pragma unroll 1
  for (int turn = 0; head < (key_head + 1) * group; ++turn) {
    QueryTerms* terms = StageTerms<Shape>(turn);
    if (Thread() < Shape::kStageRows) terms[Thread()] = {arriving.log_sum * kLog2E, arriving.delta};
    AwaitStage();
    const int query = next;
    next += Shape::kStageRows;
    if (next >= sequence.length) {
      next = offset;
      ++head;
    }
    if (head < (key_head + 1) * group)
      arriving = FetchQueries<Shape>(args, sequence, turn + 1, next, head);
    if (own >= Min(query + Shape::kStageRows, sequence.length)) continue;

    typename Shape::Scores scores = {};
    typename Shape::Scores gradients = {};
    AddScores<Shape>(scores, Shape::Own(0), Shape::Stage(turn, 0));
    AddScores<Shape>(gradients, Shape::Own(1), Shape::Stage(turn, 1));
    Mask<Shape, true>(scores, own - query);
    ForEachElement(scores, [&](int s, int q, int e) {
      Differentiate<Shape>(terms[q * kTile + ColOf(e)], scores[s][q].at[e], gradients[s][q].at[e]);
    });
    AddWeighted<Shape>(dv, scores, Shape::Stage(turn, 1));
    AddWeighted<Shape>(dk, gradients, Shape::Stage(turn, 0));
  }
  Emit<Shape>(dk, args.dk, sequence, own, key_head);
  Emit<Shape>(dv, args.dv, sequence, own, key_head);
}

// Early keys are seen by the most queries, so their blocks start first.
template <typename Shape>
__global__ void __launch_bounds__(kThreads) LongKeysKernel(AttentionBackwardArgs args) {
  const RowSpan padding = ForTilesIn<Shape>(
      args.forward, blockIdx.y,
      [&](RowSpan sequence, int offset) { KeyTile<Shape>(args, sequence, offset); });
  Clear<Shape>(args.dk, padding, static_cast<int>(blockIdx.x));
  Clear<Shape>(args.dv, padding, static_cast<int>(blockIdx.x));
}

template <typename ForQueries, typename ForKeys>
void LaunchBackward(const Queue& queue, const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  Launch(queue, LongQueriesKernel<ForQueries>,
         GridOf<ForQueries>(forward, forward.heads, ForQueries::Bytes(2)), args);
  const size_t bytes = ForKeys::Bytes(2) + 2 * ForKeys::kStageRows * sizeof(QueryTerms);
  Launch(queue, LongKeysKernel<ForKeys>,
         GridOf<ForKeys>(forward, forward.heads / forward.group(), bytes), args);
}

}  // namespace
}  // namespace long_attention

bool SuitsLongKernels(const AttentionBackwardArgs& args) {
  return SuitsLongKernels(args.forward) &&
         HaveWholeVectors(args.forward.head_width(), {args.d_out, args.dq, args.dk, args.dv});
}

// The tilings are as large as a thread's registers and 99 KiB of shared memory allow.
void LongAttentionBackward(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums) {
  using long_attention::LaunchBackward;
  using long_attention::Tiling;
  (args.forward.head_width() == 64
       ? LaunchBackward<Tiling<64, 2, 2>, Tiling<64, 1, 4>>
       : LaunchBackward<Tiling<128, 1, 2>, Tiling<128, 1, 2>>)(queue, args);
  AddRows(queue, args.dq, args.dq_bias, sums);
  AddRows(queue, args.dk, args.dk_bias, sums);
  AddRows(queue, args.dv, args.dv_bias, sums);
}

}  // namespace deeppipe::cuda
