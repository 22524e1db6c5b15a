// The backward pass of causal attention over long sequences. One kernel finds the gradient of the
// queries, and another those of the keys and values. Both recompute the weights, so every gradient
// has one writer and one order of sums.
//
// Both have a block for each head of queries, since a few heads of keys would not fill a GPU. Where
// a group shares its keys, each head writes parts in fp32, and a third kernel adds those in order.
// In a slice, the keys' kernel has blocks for all the window's keys, and they stream its few
// queries.
#include "runtime/arena.h"
#include "runtime/cuda/kernels/attention/key_sums.cuh"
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
  score = Exp2(fmaf(score, Shape::kScale * kLog2E, -terms.log_sum));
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
  if (query < sequence.length && Lane() % kLanesPerRow == 0 && (!Shape::kSliced || blockIdx.z == 0))
    *At<float>(args.spare, row, head) = sum;
  return {*At<float>(args.forward.log_sum, row, head) * kLog2E, sum};
}

template <typename Shape>
__device__ __forceinline__ void QueryTile(const AttentionBackwardArgs& args, int index,
                                          int offset) {
  const RowSpan sequence = args.forward.queries[index];
  const auto head = static_cast<int>(blockIdx.x);
  const int own = offset + Warp() * Shape::kWarpRows;
  Fetch<Shape, Shape::kTileRows>(Shape::Own(0), args.forward.q, sequence, offset, head);
  Fetch<Shape, Shape::kTileRows>(Shape::Own(1), args.d_out, sequence, offset, head);
  KeyStream<Shape> stream(args.forward, index, offset);
  QueryTerms terms[Shape::kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kStrips; ++i) {
    terms[i / 2][i % 2] = FindTerms<Shape>(args, sequence, own + i / 2 * kTile + RowOfHalf(i % 2));
  }
  typename Shape::Sums dq = {};
  stream.ForEachStage([&](const Bf16* keys, const Bf16* values, int lead) {
    typename Shape::Scores scores = {};
    typename Shape::Scores gradients = {};
    AddScores<Shape>(scores, SharedRows<Shape>{Shape::Own(0)}, keys);
    AddScores<Shape>(gradients, SharedRows<Shape>{Shape::Own(1)}, values);
    Mask<Shape, false>(scores, lead);
    ForEachElement(scores, [&](int s, int q, int e) {
      Differentiate<Shape>(terms[s][HalfOf(e)], scores[s][q].at[e], gradients[s][q].at[e]);
    });
    AddWeighted<Shape>(dq, gradients, keys);
  });
  if constexpr (Shape::kSliced) {
    Emit<Shape, float>(dq, args.dq, InOwnPart(args.forward, args.forward.queries[index]), own,
                       head);
  } else {
    Emit<Shape>(dq, args.dq, sequence, own, head);
  }
}

// For a slice, `dq` is a tensor of parts, in fp32.
template <typename Shape>
__global__ void __launch_bounds__(kThreads) LongQueriesKernel(AttentionBackwardArgs args) {
  const RowSpan padding =
      ForTilesIn<Shape>(args.forward, FromTheEnd(blockIdx.y, gridDim.y),
                        [&](int index, int offset) { QueryTile<Shape>(args, index, offset); });
  if constexpr (!Shape::kSliced) Clear<Shape>(args.dq, padding, static_cast<int>(blockIdx.x));
}

struct QueriesArgs : AttentionBackwardArgs {
  Tensor dq_parts;
};

__global__ void __launch_bounds__(kBlock) AddQueryPartsKernel(QueriesArgs args) {
  const Group own = OwnGroup(args.dq);
  const int end = own.row < UsedRows(args.forward) ? args.dq_parts.rows : 0;
  Floats dq = {};
  for (int row = own.row; row < end; row += args.dq.rows) {
    dq += Load<float>(args.dq_parts, InRow(own, row));
  }
  Store<Bf16>(args.dq, own, dq);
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

struct KeysArgs : AttentionBackwardArgs {
  // Given only with groups of heads. They have the rows of the keys and the columns of the queries.
  Tensor dk_parts;
  Tensor dv_parts;
};

template <typename Shape>
__device__ __forceinline__ void PassOn(const typename Shape::Sums& sums, const KeyOutlet& outlet,
                                       RowSpan keys, int offset, int head) {
  ForEachElement(sums, [&](int s, int f, int e) {
    const int row = offset + s * kTile + RowOf(e);
    if (e % 2 != 0 || row >= keys.length) return;
    outlet.WritePair(keys.first + row, head * Shape::kWidth + f * kTile + ColOf(e),
                     sums[s][f].at[e], sums[s][f].at[e + 1]);
  });
}

// The stages go through the queries that see the tile.
template <typename Shape>
__device__ __forceinline__ void KeyTile(const KeysArgs& args, int index, int offset) {
  const RowSpan sequence = args.forward.queries[index];
  const auto keys = [&] { return Shape::kSliced ? args.forward.keys[index] : sequence; };
  // Where the tile starts, counted as the queries are. That is below 0 in an earlier slice.
  const int start = offset + sequence.length - keys().length;
  const int first_query = Shape::kSliced ? Max(start, 0) : start;
  const auto head = static_cast<int>(blockIdx.x);
  const int key_head = KeyHeadOf(args.forward, blockIdx.x);
  const int own = start + Warp() * Shape::kWarpRows;
  Fetch<Shape, Shape::kTileRows>(Shape::Own(0), args.forward.k, keys(), offset, key_head);
  Fetch<Shape, Shape::kTileRows>(Shape::Own(1), args.forward.v, keys(), offset, key_head);
  typename Shape::Sums dk = {};
  typename Shape::Sums dv = {};
  QueryTerms arriving = FetchQueries<Shape>(args, sequence, 0, first_query, head);
#pragma unroll 1
  for (int turn = 0, query = first_query; query < sequence.length;
       ++turn, query += Shape::kStageRows) {
    QueryTerms* terms = StageTerms<Shape>(turn);
    if (Thread() < Shape::kStageRows) terms[Thread()] = {arriving.log_sum * kLog2E, arriving.delta};
    AwaitStage();
    const int next = query + Shape::kStageRows;
    if (next < sequence.length)
      arriving = FetchQueries<Shape>(args, sequence, turn + 1, next, head);
    if (own >= Min(next, sequence.length)) continue;

    typename Shape::Scores scores = {};
    typename Shape::Scores gradients = {};
    AddScores<Shape>(scores, SharedRows<Shape>{Shape::Own(0)}, Shape::Stage(turn, 0));
    AddScores<Shape>(gradients, SharedRows<Shape>{Shape::Own(1)}, Shape::Stage(turn, 1));
    Mask<Shape, true>(scores, own - query);
    ForEachElement(scores, [&](int s, int q, int e) {
      Differentiate<Shape>(terms[q * kTile + ColOf(e)], scores[s][q].at[e], gradients[s][q].at[e]);
    });
    AddWeighted<Shape>(dv, scores, Shape::Stage(turn, 1));
    AddWeighted<Shape>(dk, gradients, Shape::Stage(turn, 0));
  }
  const int own_key = own + keys().length - sequence.length;
  if (Given(args.dk_parts)) {
    Emit<Shape, float>(dk, args.dk_parts, keys(), own_key, head);
    Emit<Shape, float>(dv, args.dv_parts, keys(), own_key, head);
  } else if constexpr (Shape::kSliced) {
    PassOn<Shape>(dk, KeyOutlet(args, /*values=*/false, index), keys(), own_key, head);
    PassOn<Shape>(dv, KeyOutlet(args, /*values=*/true, index), keys(), own_key, head);
  } else {
    Emit<Shape>(dk, args.dk, sequence, own, head);
    Emit<Shape>(dv, args.dv, sequence, own, head);
  }
}

// Early keys are seen by the most queries, so their blocks start first.
template <typename Shape>
__global__ void __launch_bounds__(kThreads) LongKeysKernel(KeysArgs args) {
  RowSpan padding = ForTilesIn<Shape, Shape::kSliced>(
      args.forward, blockIdx.y,
      [&](int index, int offset) { KeyTile<Shape>(args, index, offset); });
  if (Given(args.dk_parts)) return;
  if constexpr (Shape::kSliced) {
    padding.first -= args.forward.batch->first_row;
    padding.length = Min(padding.length, args.dk.rows - padding.first);
  }
  Clear<Shape>(args.dk, padding, static_cast<int>(blockIdx.x));
  Clear<Shape>(args.dv, padding, static_cast<int>(blockIdx.x));
}

// Its threads cover the rows of the keys. The padding rows have no parts, and become 0.
__global__ void __launch_bounds__(kBlock) AddHeadsKernel(KeysArgs args) {
  const AttentionArgs& forward = args.forward;
  const Group own = OwnGroup(forward.k);
  const int first_own = forward.sliced ? forward.batch->first_row : 0;
  if (own.row >= first_own + args.dk.rows || (forward.sliced && own.row < forward.keys[0].first)) {
    return;
  }
  const bool used = own.row < first_own + UsedRows(forward);
  const int heads = used ? forward.q.cols / forward.k.cols : 0;
  const int width = forward.q.cols / forward.heads;
  Group part = {own.row, own.col / width * width * heads + own.col % width, own.count};
  Floats dk = {};
  Floats dv = {};
  for (int head = 0; head < heads; ++head, part.col += width) {
    dk += Load<float>(args.dk_parts, part);
    dv += Load<float>(args.dv_parts, part);
  }
  if (forward.sliced && used) {
    // An outlet only tells the last sequence from the others.
    const int last = forward.batch->sequences - 1;
    const int sequence = own.row >= forward.keys[last].first ? last : 0;
    KeyOutlet(args, /*values=*/false, sequence).Write<Bf16>(own, dk);
    KeyOutlet(args, /*values=*/true, sequence).Write<Bf16>(own, dv);
  } else {
    Store<Bf16>(args.dk, InRow(own, own.row - first_own), dk);
    Store<Bf16>(args.dv, InRow(own, own.row - first_own), dv);
  }
}

template <typename Shape>
void LaunchQueries(const Queue& queue, const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  const int parts = PartsOf(forward);
  const Grid grid = GridOf<Shape>(forward.q.rows, forward.heads, Shape::Bytes(2), parts);
  if (parts == 1) return Launch(queue, LongQueriesKernel<Shape>, grid, args);
  AttentionBackwardArgs in_parts = args;
  in_parts.dq = Arena(queue.head_parts).Take(DType::kF32, parts * forward.q.rows, forward.q.cols);
  Launch(queue, LongQueriesKernel<Sliced<Shape>>, grid, in_parts);
  Launch(queue, AddQueryPartsKernel, GridOver(args.dq), QueriesArgs{args, in_parts.dq});
}

template <typename ForQueries, typename ForKeys>
void LaunchBackward(const Queue& queue, const AttentionBackwardArgs& args) {
  const AttentionArgs& forward = args.forward;
  LaunchQueries<ForQueries>(queue, args);
  KeysArgs keys = {args};
  if (forward.group() > 1) {
    Arena arena(queue.head_parts);
    keys.dk_parts = arena.Take(DType::kF32, forward.k.rows, forward.q.cols);
    keys.dv_parts = arena.Take(DType::kF32, forward.k.rows, forward.q.cols);
  }
  const size_t bytes = ForKeys::Bytes(2) + 2 * ForKeys::kStageRows * sizeof(QueryTerms);
  Launch(queue, forward.sliced ? LongKeysKernel<Sliced<ForKeys>> : LongKeysKernel<ForKeys>,
         GridOf<ForKeys>(forward.k.rows, forward.heads, bytes), keys);
  if (keys.dk_parts) Launch(queue, AddHeadsKernel, GridOver(forward.k), keys);
}

}  // namespace
}  // namespace long_attention

bool SuitsLongKernels(const AttentionBackwardArgs& args) {
  return SuitsLongKernels(args.forward) &&
         HaveWholeVectors(args.forward.head_width(),
                          {args.d_out, args.dq, args.dk, args.dv, args.dk_sums, args.dv_sums});
}

// The tilings are as large as a thread's registers and 99 KiB of shared memory allow.
void LongAttentionBackward(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums) {
  using long_attention::LaunchBackward;
  using long_attention::Tiling;
  (args.forward.head_width() == 64
       ? LaunchBackward<Tiling<64, 2, 2>, Tiling<64, 1, 4>>
       : LaunchBackward<Tiling<128, 1, 2>, Tiling<128, 1, 2>>)(queue, args);
  AddBiasGradients(queue, args, sums);
}

}  // namespace deeppipe::cuda
