// Attention's forward pass, with a running softmax over tiles of keys.
#include <cfloat>

#include "runtime/cuda/kernels/attention/attention.cuh"

namespace deeppipe::cuda {
namespace {

struct ForwardArgs : AttentionArgs {
  HeadShape head;
};

constexpr int kForwardTiles = 3;
// On one multiprocessor: the most that leave a thread its registers.
constexpr int ResidentBlocks(bool usual) { return usual ? 5 : 4; }

// Of a lane's two rows, over the keys so far.
struct RunningSoftmax {
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {};  // Of exp(score - largest), over the lane's own columns.

  // Turns scores into weights, and rescales what has been summed to the new maxima.
  __device__ __forceinline__ void Absorb(Fragment& scores, Panel& out) {
    float next[2] = {largest[0], largest[1]};
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) next[HalfOf(e)] = fmaxf(next[HalfOf(e)], scores.at[e]);
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      next[half] = OverLanes(kLanesPerRow, next[half], Larger());
      shrink[half] = expf(largest[half] - next[half]);
      largest[half] = next[half];
      sum[half] *= shrink[half];
    }
    ScaleRows(out, shrink);
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) {
      scores.at[e] = expf(scores.at[e] - largest[HalfOf(e)]);
      sum[HalfOf(e)] += scores.at[e];
    }
  }

  // Divides by the denominators, which `sum` then holds.
  __device__ __forceinline__ void Finish(Panel& out) {
    sum[0] = OverLanes(kLanesPerRow, sum[0], Plus());
    sum[1] = OverLanes(kLanesPerRow, sum[1], Plus());
    ScaleRows(out, {1 / sum[0], 1 / sum[1]});
  }

  static __device__ __forceinline__ void ScaleRows(Panel& panel, const float (&factors)[2]) {
#pragma unroll
    for (Fragment& fragment : panel.at) {
#pragma unroll
      for (int e = 0; e < kFragmentSize; ++e) fragment.at[e] *= factors[HalfOf(e)];
    }
  }
};

template <typename T>
__device__ __forceinline__ void AttendTile(const ForwardArgs& args, const Sequence& sequence,
                                           int query) {
  const Tile<T> q(0, args.head);
  const Tile<T> k(1, args.head);
  const Tile<T> v(2, args.head);
  const RowSpan rows = TileRows(sequence.queries, query);
  q.Fetch(args.q, rows, OwnHead());

  RunningSoftmax softmax;
  Panel out = {};
  for (int key = 0; key < sequence.KeysSeenBy(query + rows.length - 1); key += kTile) {
    k.Fetch(args.k, TileRows(sequence.keys, key), OwnKeyHead(args.head));
    v.Fetch(args.v, TileRows(sequence.keys, key), OwnKeyHead(args.head));
    const Fragment factors = DropoutFactors<false>(args, sequence, query, key, OwnHead());
    AwaitTiles();
    Fragment weights = DotRows(q, k);
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) {
      const bool seen = key + ColOf(e) < sequence.KeysSeenBy(query + RowOf(e));
      weights.at[e] = seen ? weights.at[e] * args.head.scale : -INFINITY;
    }
    softmax.Absorb(weights, out);
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) weights.at[e] *= factors.at[e];
    AddWeightedRows(out, weights, v, OwnFirstCol(args.head));
    __syncwarp();
  }
  softmax.Finish(out);
  q.Emit(out, OwnFirstCol(args.head), args.out, rows, OwnHead());

  if (OwnFirstCol(args.head) != 0 || Lane() % kLanesPerRow != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (RowOfHalf(half) >= rows.length) break;
    *At<float>(args.log_sum, rows.first + RowOfHalf(half), OwnHead()) =
        softmax.largest[half] + logf(softmax.sum[half]);
  }
}

template <typename T, bool kUsual = false>
__global__ void __launch_bounds__(kMaxBlockHeads* kWarp, ResidentBlocks(kUsual))
    AttentionKernel(ForwardArgs args) {
  if constexpr (kUsual) args.head = UsualHead(kForwardTiles);
  PrefetchWindow<T>(args.q, args.head, OwnHead());
  PrefetchWindow<T>(args.k, args.head, OwnKeyHead(args.head));
  PrefetchWindow<T>(args.v, args.head, OwnKeyHead(args.head));
  const int sequences = args.batch->sequences;
  ForOwnTiles(QueriesOf(args), sequences,
              [&](int index, int query) { AttendTile<T>(args, Sequence(args, index), query); });

  const RowSpan padding = OwnPadding(args.queries, sequences, args.q.rows);
  if (padding.length <= 0) return;
  Tile<T>(0, args.head).Emit({}, OwnFirstCol(args.head), args.out, padding, OwnHead());
  if (OwnFirstCol(args.head) == 0 && Lane() < padding.length) {
    *At<float>(args.log_sum, padding.first + Lane(), OwnHead()) = 0;
  }
}

}  // namespace

void Attention(const Queue& queue, const AttentionArgs& args) {
  const HeadShape head = HeadShapeOf(args, kForwardTiles, {args.q, args.k, args.v, args.out});
  const auto in_bf16 = IsUsual(head) ? AttentionKernel<Bf16, true> : AttentionKernel<Bf16>;
  Launch(queue, IsBf16(args.q) ? in_bf16 : AttentionKernel<float>,
         AttentionGrid(args, head, args.q.rows), ForwardArgs{args, head});
}

}  // namespace deeppipe::cuda
