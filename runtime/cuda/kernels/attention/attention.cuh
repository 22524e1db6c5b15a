// How attention's kernels share out packed sequences.
//
// A graph freezes the grid, and the sequences differ in every micro-batch. So a warp owns a window
// of 16 packed rows, one head and one panel of columns. It computes every tile that starts in its
// window, where tiles count from their sequence's first row. Short and long sentences both fill the
// GPU, and a sentence's results do not depend on its neighbours. The warps of a block take
// neighbouring heads, and never wait for each other.
#pragma once

#include <initializer_list>

#include "runtime/cuda/kernels/tiles.cuh"

namespace deeppipe::cuda {

static_assert(kTile == kWindowRows);
inline constexpr int kMaxBlockHeads = 4;

inline HeadShape HeadShapeOf(const AttentionArgs& args, int tiles,
                             std::initializer_list<Tensor> tensors) {
  const int width = args.head_width();
  return {width, 1 / sqrtf(static_cast<float>(width)), HaveWholeVectors(width, tensors), tiles,
          args.group()};
}

// A warp's time goes on index arithmetic. So each kernel is also compiled for the head that nearly
// all models have, where most of that is constant.
constexpr HeadShape UsualHead(int tiles) { return {64, 0.125F, true, tiles, 1}; }

inline bool IsUsual(HeadShape head) {
  return head.width == UsualHead(0).width && head.whole_vectors && head.group == 1;
}

inline Grid AttentionGrid(const AttentionArgs& args, HeadShape head, int rows) {
  const size_t warp_bytes = head.tiles * (IsBf16(args.q) ? Tile<Bf16>::Bytes(head.width)
                                                         : Tile<float>::Bytes(head.width));
  // Larger blocks would leave much of a multiprocessor's shared memory unused.
  int heads = kMaxBlockHeads;
  while (heads > 1 && (args.heads % heads != 0 || heads * warp_bytes > kSharedBytesByDefault))
    --heads;
  // Heads come first, so that blocks that run together read whole rows of memory.
  return {.blocks = Blocks(args.heads / heads, WindowsIn(rows), CeilDiv(head.width, kPanelCols)),
          .threads = heads * kWarp,
          .shared_bytes = heads * warp_bytes};
}

__device__ __forceinline__ int OwnWindow() {
  return static_cast<int>(FromTheEnd(blockIdx.y, gridDim.y)) * kTile;
}
__device__ __forceinline__ int OwnHead() { return static_cast<int>(blockIdx.x) * Warps() + Warp(); }
__device__ __forceinline__ int OwnKeyHead(HeadShape head) { return OwnHead() / head.group; }
__device__ __forceinline__ int OwnFirstCol(HeadShape head) {
  return head.width <= kPanelCols ? 0 : static_cast<int>(blockIdx.z) * kPanelCols;
}

__device__ __forceinline__ int EndOf(RowSpan span) { return span.first + span.length; }

// The rows of the tile that starts `offset` rows into a sequence.
__device__ __forceinline__ RowSpan TileRows(RowSpan sequence, int offset) {
  return {sequence.first + offset, Min(sequence.length - offset, kTile)};
}

// Starts to fetch the window's rows, which are known before its tiles are. Whichever warp has
// their tiles runs at about the same time.
template <typename T>
__device__ __forceinline__ void PrefetchWindow(const Tensor& tensor, HeadShape head, int index) {
  const int row = OwnWindow() + Lane() % kTile;
  const int col = index * head.width + Lane() / kTile * (head.width / 2);
  if (row < tensor.rows) PrefetchLine(At<T>(tensor, row, col));
}

// The queries, or the keys.
struct Side {
  const RowSpan* spans;
  const int32_t* windows;
  int rows;
};
__device__ __forceinline__ Side QueriesOf(const AttentionArgs& args) {
  return {args.queries, args.query_windows, args.q.rows};
}
__device__ __forceinline__ Side KeysOf(const AttentionArgs& args) {
  return {args.keys, args.key_windows, args.k.rows};
}

// Calls visit(sequence, offset) for each tile that starts in the window.
template <typename Visit>
__device__ __forceinline__ void ForOwnTiles(Side side, int count, Visit visit) {
  const int window = OwnWindow();
  if (window >= side.rows) return;
  for (int sequence = side.windows[window / kTile]; sequence < count; ++sequence) {
    const RowSpan span = side.spans[sequence];
    if (span.first >= window + kTile) break;
    const int offset = (Max(window - span.first, 0) + kTile - 1) / kTile * kTile;
    if (offset < span.length) visit(sequence, offset);
  }
}

// The window's rows after the last span. The length is 0 or less if there are none.
__device__ __forceinline__ RowSpan OwnPadding(const RowSpan* spans, int count, int rows) {
  const int first = Max(OwnWindow(), count == 0 ? 0 : EndOf(spans[count - 1]));
  return {first, Min(OwnWindow() + kTile, rows) - first};
}

// One sequence. Its queries and keys are counted from 0.
struct Sequence {
  RowSpan queries;
  RowSpan keys;
  int reach;  // Query i sees the keys below i + reach.

  __device__ Sequence(const AttentionArgs& args, int index)
      : queries(args.queries[index]),
        keys(args.keys[index]),
        reach(args.causal ? keys.length - queries.length + 1 : keys.length) {}

  __device__ int KeysSeenBy(int query) const { return Min(query + reach, keys.length); }
};

// Dropout's factors for the tile of weights at `query` and `key`. Each lane draws for eight keys of
// one query, and the lanes then exchange bits.
template <bool kKeysAreRows>
__device__ __forceinline__ Fragment DropoutFactors(const AttentionArgs& args,
                                                   const Sequence& sequence, int query, int key,
                                                   int head) {
  const Dropout& dropout = args.dropout;
  Fragment factors = {{1, 1, 1, 1, 1, 1, 1, 1}};
  if (dropout.threshold == 0) return factors;
  const uint32_t row = dropout.batch->first_row + sequence.queries.first + query + Lane() % kTile;
  const auto draws = DropoutDraws(*dropout.batch, dropout.site, row * args.heads + head,
                                  key / kGroup + Lane() / kTile);
  uint32_t kept = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) kept |= (DrawAt(draws, i) >= dropout.threshold ? 1U : 0U) << i;
#pragma unroll
  for (int e = 0; e < kFragmentSize; ++e) {
    const int own_query = kKeysAreRows ? ColOf(e) : RowOf(e);
    const int own_key = kKeysAreRows ? RowOf(e) : ColOf(e);
    const uint32_t bits = __shfl_sync(kAllLanes, kept, own_query + kTile * (own_key / kGroup));
    factors.at[e] = (bits >> (own_key % kGroup) & 1) != 0 ? dropout.scale : 0.0F;
  }
  return factors;
}

}  // namespace deeppipe::cuda
