// Attention's backward pass. A warp takes its tiles of queries and then its tiles of keys. Both
// recompute the weights, so every gradient has one writer and needs no atomics. A short sentence is
// done whole, with its first queries. The first warp of a group of heads does the group's keys.
#include "runtime/cuda/kernels/attention/key_sums.cuh"
#include "runtime/cuda/kernels/attention/short.cuh"
#include "runtime/cuda/row_sums.h"

namespace deeppipe::cuda {
namespace {

struct BackwardArgs : AttentionBackwardArgs {
  HeadShape head;
  // Each has a row for each window.
  Tensor dq_parts;
  Tensor dk_parts;
  Tensor dv_parts;
};

constexpr int kBackwardTiles = 4;
// On one multiprocessor. It leaves a thread the registers for two panels, and for the arithmetic
// of a head whose shape is not constant.
template <bool kUsual>
constexpr int kResidentBlocks = kUsual ? 3 : 2;

template <typename T>
struct Tiles {
  __device__ explicit Tiles(HeadShape head) : q(0, head), d_out(1, head), k(2, head), v(3, head) {}

  __device__ __forceinline__ void FetchQueries(const BackwardArgs& args, RowSpan rows,
                                               int head) const {
    q.Fetch(args.forward.q, rows, head);
    d_out.Fetch(args.d_out, rows, head);
  }
  __device__ __forceinline__ void FetchKeys(const BackwardArgs& args, RowSpan rows) const {
    k.Fetch(args.forward.k, rows, OwnKeyHead(args.head));
    v.Fetch(args.forward.v, rows, OwnKeyHead(args.head));
  }

  Tile<T> q;
  Tile<T> d_out;
  Tile<T> k;
  Tile<T> v;
};

// What the softmax's gradient needs of a query. Lane i holds that of the tile's row i.
struct QueryTerms {
  float log_sum;
  float delta;
  int head;
};

__device__ __forceinline__ float OwnValue(const Tensor& per_query, RowSpan rows, int head) {
  return Lane() < rows.length ? *At<float>(per_query, rows.first + Lane(), head) : 0.0F;
}

struct TileGradients {
  Fragment weights;  // After dropout.
  Fragment d_scores;
};

template <bool kKeysAreRows, typename T>
__device__ __forceinline__ TileGradients Differentiate(const BackwardArgs& args,
                                                       const Tiles<T>& tiles,
                                                       const Sequence& sequence, int query, int key,
                                                       QueryTerms terms) {
  const Fragment factors =
      DropoutFactors<kKeysAreRows>(args.forward, sequence, query, key, terms.head);
  const Fragment scores = kKeysAreRows ? DotRows(tiles.k, tiles.q) : DotRows(tiles.q, tiles.k);
  const Fragment d_weights =
      kKeysAreRows ? DotRows(tiles.v, tiles.d_out) : DotRows(tiles.d_out, tiles.v);
  TileGradients result;
#pragma unroll
  for (int e = 0; e < kFragmentSize; ++e) {
    const int own_query = kKeysAreRows ? ColOf(e) : RowOf(e);
    const int own_key = kKeysAreRows ? RowOf(e) : ColOf(e);
    const float log_sum = __shfl_sync(kAllLanes, terms.log_sum, own_query);
    const float delta = __shfl_sync(kAllLanes, terms.delta, own_query);
    const bool seen = query + own_query < sequence.queries.length &&
                      key + own_key < sequence.KeysSeenBy(query + own_query);
    const float weight = seen ? expf(scores.at[e] * args.head.scale - log_sum) : 0.0F;
    result.weights.at[e] = weight * factors.at[e];
    result.d_scores.at[e] = args.head.scale * weight * (d_weights.at[e] * factors.at[e] - delta);
  }
  return result;
}

// Lane i gets d_out . out of row i. Two lanes share each row.
template <typename T>
__device__ __forceinline__ float Delta(const BackwardArgs& args, RowSpan rows, int head) {
  const int width = args.head.width;
  const int row = Lane() % kTile;
  float sum = 0;
#pragma unroll 2
  for (int col = Lane() / kTile * kGroup; col < width; col += 2 * kGroup) {
    const Group group = {rows.first + row, head * width + col, row < rows.length ? width - col : 0};
    const Packed<T> packed_out = LoadPacked<T>(args.forward.out, group);
    const Floats d_out = Load<T>(args.d_out, group);
    const Floats out = Widen(packed_out);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sum += d_out.at[i] * out.at[i];
  }
  return sum + __shfl_xor_sync(kAllLanes, sum, kTile);
}

template <typename T>
__device__ __forceinline__ QueryTerms TermsOf(const BackwardArgs& args, RowSpan rows, int head) {
  return {OwnValue(args.forward.log_sum, rows, head), Delta<T>(args, rows, head), head};
}

template <typename T>
__device__ __forceinline__ void QueryTileBackward(const BackwardArgs& args, const Tiles<T>& tiles,
                                                  const Sequence& sequence, int query,
                                                  GradientWriter& writer) {
  const RowSpan rows = TileRows(sequence.queries, query);
  tiles.FetchQueries(args, rows, OwnHead());
  tiles.FetchKeys(args, TileRows(sequence.keys, 0));
  const QueryTerms terms = TermsOf<T>(args, rows, OwnHead());
  Panel dq = {};
  for (int key = 0; key < sequence.KeysSeenBy(query + rows.length - 1); key += kTile) {
    if (key > 0) tiles.FetchKeys(args, TileRows(sequence.keys, key));
    AwaitTiles();
    const TileGradients gradients = Differentiate<false>(args, tiles, sequence, query, key, terms);
    AddWeightedRows(dq, gradients.d_scores, tiles.k, OwnFirstCol(args.head));
    __syncwarp();
  }
  writer.Write<kDq>(tiles.q, dq, rows);
}

template <typename T>
__device__ __forceinline__ void PassOn(const Panel& panel, const KeyOutlet& outlet, RowSpan rows,
                                       HeadShape head) {
#pragma unroll
  for (int i = 0; i < kPanelFragments * kFragmentSize; i += 2) {
    const int e = i % kFragmentSize;
    const Fragment& fragment = panel.at[i / kFragmentSize];
    const int col = OwnFirstCol(head) + i / kFragmentSize * kTile + ColOf(e);
    if (RowOf(e) >= rows.length || col >= head.width) continue;
    outlet.Write<T>(
        {rows.first + RowOf(e), OwnKeyHead(head) * head.width + col, col + 1 < head.width ? 2 : 1},
        {{fragment.at[e], fragment.at[e + 1]}});
  }
}

// Gives the gradients of the tile's keys and values to write(dk, dv, rows).
template <typename T, typename Write>
__device__ __forceinline__ void KeyTileBackward(const BackwardArgs& args, const Tiles<T>& tiles,
                                                const Sequence& sequence, int key, Write write) {
  const RowSpan rows = TileRows(sequence.keys, key);
  tiles.FetchKeys(args, rows);
  Panel dk = {};
  Panel dv = {};
  const int first_query = Max(key + 1 - sequence.reach, 0);
  for (int member = 0; member < args.head.group; ++member) {
    const int head = OwnHead() + member;
    for (int query = first_query; query < sequence.queries.length; query += kTile) {
      const RowSpan query_rows = TileRows(sequence.queries, query);
      tiles.FetchQueries(args, query_rows, head);
      const QueryTerms terms = TermsOf<T>(args, query_rows, head);
      AwaitTiles();
      const TileGradients gradients = Differentiate<true>(args, tiles, sequence, query, key, terms);
      AddWeightedRows(dv, gradients.weights, tiles.d_out, OwnFirstCol(args.head));
      AddWeightedRows(dk, gradients.d_scores, tiles.q, OwnFirstCol(args.head));
      __syncwarp();
    }
  }
  write(dk, dv, rows);
}

template <typename T, bool kUsual = false>
__global__ void __launch_bounds__(kMaxBlockHeads* kWarp, kResidentBlocks<kUsual>)
    AttentionBackwardKernel(BackwardArgs args) {
  if constexpr (kUsual) args.head = UsualHead(kBackwardTiles * kShortTiles);
  PrefetchWindow<T>(args.forward.q, args.head, OwnHead());
  PrefetchWindow<T>(args.d_out, args.head, OwnHead());
  PrefetchWindow<T>(args.forward.k, args.head, OwnKeyHead(args.head));
  PrefetchWindow<T>(args.forward.v, args.head, OwnKeyHead(args.head));
  GradientWriter writer(args, args.head);
  const Tiles<T> tiles(args.head);
  const int sequences = args.forward.batch->sequences;
  const bool sliced = !kUsual && args.forward.sliced;
  ForOwnTiles(QueriesOf(args.forward), sequences, [&](int index, int query) {
    const Sequence sequence(args.forward, index);
    if (sliced || !IsShort<T>(sequence, args.head)) {
      QueryTileBackward(args, tiles, sequence, query, writer);
    } else if constexpr (kIsBf16<T>) {
      if (query == 0) ShortBackward(args, args.head, sequence).Run(writer);
    }
  });
  const bool leads = OwnHead() % args.head.group == 0;
  ForOwnTiles(KeysOf(args.forward), leads ? sequences : 0, [&](int index, int key) {
    const Sequence sequence(args.forward, index);
    if (!sliced && IsShort<T>(sequence, args.head)) return;
    KeyTileBackward(args, tiles, sequence, key,
                    [&](const Panel& dk, const Panel& dv, RowSpan rows) {
                      if (sliced) {
                        PassOn<T>(dk, KeyOutlet(args, /*values=*/false, index), rows, args.head);
                        PassOn<T>(dv, KeyOutlet(args, /*values=*/true, index), rows, args.head);
                      } else {
                        writer.Write<kDk>(tiles.k, dk, rows);
                        writer.Write<kDv>(tiles.v, dv, rows);
                      }
                    });
  });
  writer.StoreSums<kDq>(args.dq_parts);
  writer.StoreSums<kDk>(args.dk_parts);
  writer.StoreSums<kDv>(args.dv_parts);

  const auto clear_padding = [&](const Tensor& gradient, const RowSpan* spans, int head) {
    const RowSpan padding = OwnPadding(spans, sequences, gradient.rows);
    if (padding.length > 0) tiles.q.Emit({}, OwnFirstCol(args.head), gradient, padding, head);
  };
  clear_padding(args.dq, args.forward.queries, OwnHead());
  if (!leads) return;
  const RowSpan* own_keys = sliced ? args.forward.queries : args.forward.keys;
  clear_padding(args.dk, own_keys, OwnKeyHead(args.head));
  clear_padding(args.dv, own_keys, OwnKeyHead(args.head));
}

}  // namespace

void AttentionBackward(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums) {
  const AttentionArgs& forward = args.forward;
  HeadShape head =
      HeadShapeOf(forward, kBackwardTiles,
                  {forward.q, forward.k, forward.v, args.d_out, args.dq, args.dk, args.dv});
  const bool bf16 = IsBf16(forward.q);
  if (bf16 && head.width <= kPanelCols) head.tiles *= kShortTiles;
  const auto in_bf16 = IsUsual(head) && !forward.sliced ? AttentionBackwardKernel<Bf16, true>
                                                        : AttentionBackwardKernel<Bf16>;
  const int rows = std::max(forward.q.rows, forward.k.rows);
  const auto launch = [&](const RowSums::Three& parts) {
    Launch(queue, bf16 ? in_bf16 : AttentionBackwardKernel<float>,
           AttentionGrid(forward, head, rows),
           BackwardArgs{args, head, parts[0], parts[1], parts[2]});
  };
  if (forward.sliced) {
    launch({});
    AddBiasGradients(queue, args, sums);
  } else {
    sums.Add(queue, {args.dq_bias, args.dk_bias, args.dv_bias}, WindowsIn(rows), launch);
  }
}

void AddBiasGradients(const Queue& queue, const AttentionBackwardArgs& args, RowSums& sums) {
  AddRows(queue, args.dq, args.dq_bias, sums);
  AddRows(queue, args.dk, args.dk_bias, sums);
  AddRows(queue, args.dv, args.dv_bias, sums);
}

}  // namespace deeppipe::cuda
