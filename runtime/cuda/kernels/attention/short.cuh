// The whole backward pass of one short sentence and head, by one warp, in bf16.
//
// Most sentences fit two tiles. Theirs are all loaded at once, and the weights stay in registers.
// So memory is read once and the softmax is computed once, where the general path does both twice.
#pragma once

#include "runtime/cuda/kernels/attention/gradients.cuh"

namespace deeppipe::cuda {

inline constexpr int kShortTiles = 2;

template <typename T>
__device__ __forceinline__ bool IsShort(const Sequence& sequence, HeadShape head) {
  return kIsBf16<T> && head.width <= kPanelCols && head.group == 1 &&
         Max(sequence.queries.length, sequence.keys.length) <= kShortTiles * kTile;
}

class ShortBackward {
 public:
  __device__ ShortBackward(const AttentionBackwardArgs& args, HeadShape head,
                           const Sequence& sequence)
      : args_(args), head_(head), sequence_(sequence) {}

  __device__ __forceinline__ void Run(GradientWriter& writer) {
    const RowSpan queries = sequence_.queries;
    const RowSpan keys = sequence_.keys;
#pragma unroll
    for (int tile = 0; tile < kShortTiles; ++tile) {
      Fetch(kQ, tile, args_.forward.q, queries);
      Fetch(kDOut, tile, args_.d_out, queries);
      Fetch(kK, tile, args_.forward.k, keys);
      Fetch(kV, tile, args_.forward.v, keys);
    }
    const int own_row = queries.first + Min(Lane(), queries.length - 1);
    const float log_sum = *At<float>(args_.forward.log_sum, own_row, OwnHead());
    AwaitTiles();
#pragma unroll
    for (int q = 0; q < kShortTiles; ++q) {
      if (Has(queries, q)) Differentiate(q, log_sum);
    }

    // The values are no longer needed, so the results leave through their first tile.
    const Tile<Bf16> outlet = TileOf(kV, 0);
#pragma unroll
    for (int q = 0; q < kShortTiles; ++q) {
      if (!Has(queries, q)) break;
      Panel dq = {};
#pragma unroll
      for (int k = 0; k < kShortTiles; ++k) {
        if (Sees(q, k)) AddWeightedRows(dq, d_scores_[q][k], TileOf(kK, k), 0);
      }
      writer.Write<kDq>(outlet, dq, TileRows(queries, q * kTile));
    }
#pragma unroll
    for (int k = 0; k < kShortTiles; ++k) {
      if (!Has(keys, k)) break;
      const RowSpan rows = TileRows(keys, k * kTile);
      writer.Write<kDk>(outlet, SumOverQueries(d_scores_, k, kQ), rows);
      writer.Write<kDv>(outlet, SumOverQueries(weights_, k, kDOut), rows);
    }
  }

 private:
  enum Input : uint8_t { kQ, kDOut, kK, kV };
  using Squares = uint4[kShortTiles][kShortTiles];  // By tile of queries, then of keys.

  static __device__ bool Has(RowSpan span, int tile) { return tile * kTile < span.length; }

  __device__ bool Sees(int q, int k) const {
    return Has(sequence_.queries, q) && k * kTile < sequence_.KeysSeenBy(q * kTile + kTile - 1);
  }

  __device__ Tile<Bf16> TileOf(Input input, int tile) const {
    return {input * kShortTiles + tile, head_};
  }

  __device__ __forceinline__ void Fetch(Input input, int tile, const Tensor& from,
                                        RowSpan span) const {
    if (Has(span, tile)) TileOf(input, tile).Fetch(from, TileRows(span, tile * kTile), OwnHead());
  }

  // Lane i brings the `log_sum` of query i. With whole rows of weights at hand, d_out . out is
  // their product with their gradients, so `out` is not read.
  __device__ __forceinline__ void Differentiate(int q, float log_sum) {
    const int query = q * kTile;
    float log_sums[2];
    int seen[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = query + RowOfHalf(half);
      log_sums[half] = __shfl_sync(kAllLanes, log_sum, row);
      seen[half] = row < sequence_.queries.length ? sequence_.KeysSeenBy(row) : 0;
    }

    Fragment weights[kShortTiles] = {};
    Fragment d_weights[kShortTiles] = {};
    float delta[2] = {};
#pragma unroll
    for (int k = 0; k < kShortTiles; ++k) {
      if (!Sees(q, k)) break;
      Fragment dropped =
          DropoutFactors<false>(args_.forward, sequence_, query, k * kTile, OwnHead());
      weights[k] = DotRows(TileOf(kQ, q), TileOf(kK, k));
      d_weights[k] = DotRows(TileOf(kDOut, q), TileOf(kV, k));
#pragma unroll
      for (int e = 0; e < kFragmentSize; ++e) {
        const float exponent = weights[k].at[e] * head_.scale - log_sums[HalfOf(e)];
        weights[k].at[e] = k * kTile + ColOf(e) < seen[HalfOf(e)] ? expf(exponent) : 0.0F;
        d_weights[k].at[e] *= dropped.at[e];
        dropped.at[e] *= weights[k].at[e];
        delta[HalfOf(e)] += weights[k].at[e] * d_weights[k].at[e];
      }
      weights_[q][k] = PackSquare(dropped);
    }

#pragma unroll
    for (float& sum : delta) sum = OverLanes(kLanesPerRow, sum, Plus());
#pragma unroll
    for (int k = 0; k < kShortTiles; ++k) {
#pragma unroll
      for (int e = 0; e < kFragmentSize; ++e) {
        weights[k].at[e] *= head_.scale * (d_weights[k].at[e] - delta[HalfOf(e)]);
      }
      d_scores_[q][k] = PackSquare(weights[k]);
    }
  }

  __device__ __forceinline__ Panel SumOverQueries(const Squares& squares, int k,
                                                  Input input) const {
    Panel sums = {};
#pragma unroll
    for (int q = 0; q < kShortTiles; ++q) {
      if (Sees(q, k)) AddWeightedRows(sums, TransposeSquare(squares[q][k]), TileOf(input, q), 0);
    }
    return sums;
  }

  const AttentionBackwardArgs& args_;
  HeadShape head_;
  Sequence sequence_;
  Squares weights_ = {};  // After dropout.
  Squares d_scores_ = {};
};

}  // namespace deeppipe::cuda
