// What the kernels of causal attention over long sequences share. They follow the design of Dao's
// "FlashAttention-2", arXiv:2307.08691, in bf16.
//
// A block owns a window of packed rows and one head, and computes every tile that starts in that
// window. Its four warps each have a few strips of 16 of the tile's rows. The other side's rows
// stream through shared memory in stages, and the next stage loads while one is multiplied.
//
// A slice of a window has too few queries to fill a GPU. So several blocks share each tile of them,
// each takes a part of its keys, and another kernel joins their results in order.
#pragma once

#include "runtime/cuda/bounds.h"
#include "runtime/cuda/kernels/tiles.cuh"

namespace deeppipe::cuda::long_attention {

inline constexpr int kThreads = 4 * kWarp;
inline constexpr float kLog2E = 1.44269504F;

// Both the tile and a stage are counted in squares of 16 rows.
template <int kHeadWidth, int kWarpStrips, int kStageSquares>
struct Tiling {
  static constexpr bool kSliced = false;
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kStrips = kWarpStrips;
  static constexpr int kSquares = kStageSquares;
  static constexpr int kWarpRows = kStrips * kTile;
  static constexpr int kTileRows = kThreads / kWarp * kWarpRows;
  static constexpr int kStageRows = kSquares * kTile;
  static constexpr int kStride = Tile<Bf16>::Stride(kWidth);
  static constexpr float kScale = kWidth == 64 ? 0.125F : 0.088388348F;
  static_assert(HasLongKernels(kWidth));

  // Shared memory holds two stages of two tensors each, and then `own` tensors of the tile.
  static constexpr size_t Bytes(int own) {
    return sizeof(Bf16) * kStride * (4 * kStageRows + own * kTileRows);
  }
  static __device__ __forceinline__ Bf16* Stage(int turn, int tensor) {
    return SharedMemory<Bf16>() + (turn % 2 * 2 + tensor) * kStageRows * kStride;
  }
  static __device__ __forceinline__ Bf16* Own(int tensor) {
    return SharedMemory<Bf16>() + (4 * kStageRows + tensor * kTileRows) * kStride;
  }

  // A warp's rows against a stage's, and against the head's columns.
  using Scores = Fragment[kStrips][kSquares];
  using Sums = Fragment[kStrips][kWidth / kTile];
};

// The kernels of slices are compiled apart, so that the others keep their registers.
template <typename Shape>
struct Sliced : Shape {
  static constexpr bool kSliced = true;
};

// The block starts to load kRows rows of a head from `offset` on, with zeros after the sequence.
template <typename Shape, int kRows>
__device__ __forceinline__ void Fetch(Bf16* to, const Tensor& from, RowSpan sequence, int offset,
                                      int head) {
  constexpr int kThreadsPerRow = Shape::kWidth / kGroup;
  constexpr int kRowsAtOnce = kThreads / kThreadsPerRow;
  const int row = Thread() / kThreadsPerRow;
  const int col = Thread() % kThreadsPerRow * kGroup;
  const Bf16* source = At<Bf16>(from, sequence.first + offset + row, head * Shape::kWidth + col);
  const int left = sequence.length - offset - row;
#pragma unroll
  for (int first = 0; first < kRows; first += kRowsAtOnce) {
    CopyAsyncOrZero(to + ((first + row) * Shape::kStride + col), source, first < left);
    source += kRowsAtOnce * from.stride;
  }
}

// After this the loads have arrived, and no warp still reads the stage before.
__device__ __forceinline__ void AwaitStage() {
  WaitForCopies();
  __syncthreads();
}

template <typename Shape, bool kTransposed>
__device__ __forceinline__ uint4 Square(const Bf16* rows, int row, int col) {
  return LoadMatrices<kTransposed>(
      rows + ((row + Lane() % kTile) * Shape::kStride + col + Lane() / kTile * 8));
}

// The warp's rows of one of the tile's tensors, read from shared memory each time.
template <typename Shape>
struct SharedRows {
  const Bf16* tile;

  __device__ __forceinline__ uint4 At(int strip, int col) const {
    return Square<Shape, false>(tile, Warp() * Shape::kWarpRows + strip * kTile, col);
  }
};

// scores += own stage^T
template <typename Shape, typename Rows>
__device__ __forceinline__ void AddScores(typename Shape::Scores& scores, const Rows& own,
                                          const Bf16* stage) {
#pragma unroll
  for (int col = 0; col < Shape::kWidth; col += kTile) {
    uint4 left[Shape::kStrips];
#pragma unroll
    for (int s = 0; s < Shape::kStrips; ++s) left[s] = own.At(s, col);
#pragma unroll
    for (int q = 0; q < Shape::kSquares; ++q) {
      const uint4 right = Square<Shape, false>(stage, q * kTile, col);
#pragma unroll
      for (int s = 0; s < Shape::kStrips; ++s) {
        MultiplyAdd(scores[s][q].at, left[s], right.x, right.z);
        MultiplyAdd(scores[s][q].at + 4, left[s], right.y, right.w);
      }
    }
  }
}

// sums += weights stage
template <typename Shape>
__device__ __forceinline__ void AddWeighted(typename Shape::Sums& sums,
                                            const typename Shape::Scores& weights,
                                            const Bf16* stage) {
#pragma unroll
  for (int q = 0; q < Shape::kSquares; ++q) {
    uint4 left[Shape::kStrips];
#pragma unroll
    for (int s = 0; s < Shape::kStrips; ++s) left[s] = PackSquare(weights[s][q]);
#pragma unroll
    for (int f = 0; f < Shape::kWidth / kTile; ++f) {
      const uint4 right = Square<Shape, true>(stage, q * kTile, f * kTile);
#pragma unroll
      for (int s = 0; s < Shape::kStrips; ++s) {
        MultiplyAdd(sums[s][f].at, left[s], right.x, right.y);
        MultiplyAdd(sums[s][f].at + 4, left[s], right.z, right.w);
      }
    }
  }
}

// Calls visit(strip, square, element) for each of a lane's values.
template <int kStrips, int kSquares, typename Visit>
__device__ __forceinline__ void ForEachElement(const Fragment (&/*values*/)[kStrips][kSquares],
                                               Visit visit) {
#pragma unroll
  for (int i = 0; i < kStrips * kSquares * kFragmentSize; ++i) {
    visit(i / (kSquares * kFragmentSize), i / kFragmentSize % kSquares, i % kFragmentSize);
  }
}

// Hides the scores whose key comes after their query. `lead` is the warp's first row minus the
// stage's first.
template <typename Shape, bool kKeysAreRows>
__device__ __forceinline__ void Mask(typename Shape::Scores& scores, int lead) {
  if (kKeysAreRows ? lead + Shape::kWarpRows <= 1 : lead >= Shape::kStageRows - 1) return;
  ForEachElement(scores, [&](int s, int q, int e) {
    const int distance = lead + (s - q) * kTile + RowOf(e) - ColOf(e);
    if (kKeysAreRows ? distance > 0 : distance < 0) scores[s][q].at[e] = -INFINITY;
  });
}

// Writes the warp's rows, which start `offset` rows into the sequence.
template <typename Shape, typename T = Bf16>
__device__ __forceinline__ void Emit(const typename Shape::Sums& sums, const Tensor& to,
                                     RowSpan sequence, int offset, int head) {
  ForEachElement(sums, [&](int s, int f, int e) {
    const int row = offset + s * kTile + RowOf(e);
    if (e % 2 != 0 || row >= sequence.length) return;
    StorePair(At<T>(to, sequence.first + row, head * Shape::kWidth + f * kTile + ColOf(e)),
              sums[s][f].at[e], sums[s][f].at[e + 1]);
  });
}

// Calls visit(the sequence's index, offset) for each tile that starts in the window, and returns
// the window's rows after the last sequence. The rows are the queries', or else the keys'.
template <typename Shape, bool kOfKeys = false, typename Visit>
__device__ __forceinline__ RowSpan ForTilesIn(const AttentionArgs& args, unsigned window,
                                              Visit visit) {
  const int start = static_cast<int>(window) * Shape::kTileRows;
  const int end = Min(start + Shape::kTileRows, kOfKeys ? args.k.rows : args.q.rows);
  const auto spans = [&] { return kOfKeys ? args.keys : args.queries; };
  int used = kOfKeys ? Max(start, args.keys[0].first) : start;
  for (int index = (kOfKeys ? args.key_windows : args.query_windows)[start / kWindowRows];
       index < args.batch->sequences && used < end; ++index) {
    const RowSpan sequence = spans()[index];
    const int offset =
        (used - sequence.first + Shape::kTileRows - 1) / Shape::kTileRows * Shape::kTileRows;
    if (offset < sequence.length) {
      visit(index, offset);
      __syncthreads();
    }
    // Reading these again frees their registers during the visit.
    used = spans()[index].first + spans()[index].length;
  }
  return {used, end - used};
}

template <typename Shape>
__device__ __forceinline__ void Clear(const Tensor& tensor, RowSpan rows, int head) {
  constexpr int kThreadsPerRow = Shape::kWidth / kGroup;
  const int col = head * Shape::kWidth + Thread() % kThreadsPerRow * kGroup;
#pragma unroll 1
  for (int row = Thread() / kThreadsPerRow; row < rows.length; row += kThreads / kThreadsPerRow) {
    *reinterpret_cast<uint4*>(At<Bf16>(tensor, rows.first + row, col)) = uint4{};
  }
}

template <typename Shape>
Grid GridOf(int rows, int heads, size_t shared_bytes, int parts = 1) {
  return {Blocks(heads, CeilDiv(rows, Shape::kTileRows), parts), kThreads, shared_bytes};
}

inline int PartsOf(const AttentionArgs& args) {
  return args.sliced ? KeyParts(args.q.rows, args.k.rows, args.q.cols) : 1;
}

// A tensor of parts has the rows of each in turn. This gives a sequence's rows in the block's part.
__device__ __forceinline__ RowSpan InOwnPart(const AttentionArgs& args, RowSpan sequence) {
  return {sequence.first + static_cast<int>(blockIdx.z) * args.q.rows, sequence.length};
}

// The rows that are not padding.
__device__ __forceinline__ int UsedRows(const AttentionArgs& args) {
  const int sequences = args.batch->sequences;
  return sequences > 0 ? args.queries[sequences - 1].first + args.queries[sequences - 1].length : 0;
}

// The head of the keys and values that a query head reads.
__device__ __forceinline__ int KeyHeadOf(const AttentionArgs& args, unsigned head) {
  return static_cast<int>(head) / (args.q.cols / args.k.cols);
}

// The keys and values that a tile of queries sees.
template <typename Shape>
class KeyStream {
 public:
  // Starts to load the first stage.
  __device__ __forceinline__ KeyStream(const AttentionArgs& args, int sequence, int offset)
      : args_(args), head_(KeyHeadOf(args, blockIdx.x)) {
    const RowSpan keys = args.keys[sequence];
    const int diagonal = offset + keys.length - args.queries[sequence].length;
    left_ = {keys.first, Min(diagonal + Shape::kTileRows, keys.length)};
    lead_ = diagonal + Warp() * Shape::kWarpRows;
    if constexpr (Shape::kSliced) {
      const auto stages = static_cast<unsigned>(left_.length - 1) / Shape::kStageRows + 1;
      const auto first = static_cast<int>(stages * blockIdx.z / gridDim.z) * Shape::kStageRows;
      const auto end = static_cast<int>(stages * (blockIdx.z + 1) / gridDim.z) * Shape::kStageRows;
      left_ = {left_.first + first, Min(end, left_.length) - first};
      lead_ -= first;
    }
    FetchStage(0);
  }

  // Calls multiply(keys, values, lead) for each stage that the warp's queries see, with `lead` as
  // Mask takes it. The tile's own tensors must be on their way.
  template <typename Multiply>
  __device__ __forceinline__ void ForEachStage(Multiply multiply) {
#pragma unroll 1
    for (int turn = 0; left_.length > 0; turn ^= 1, lead_ -= Shape::kStageRows) {
      AwaitStage();
      left_ = {left_.first + Shape::kStageRows, left_.length - Shape::kStageRows};
      if (left_.length > 0) FetchStage(turn ^ 1);
      if (lead_ > -Shape::kWarpRows) multiply(Shape::Stage(turn, 0), Shape::Stage(turn, 1), lead_);
    }
    // A part without keys has waited for nothing, and the next tile must not meet its loads.
    if constexpr (Shape::kSliced) WaitForCopies();
  }

 private:
  __device__ __forceinline__ void FetchStage(int turn) const {
    Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 0), args_.k, left_, 0, head_);
    Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 1), args_.v, left_, 0, head_);
  }

  const AttentionArgs& args_;
  int head_;
  RowSpan left_;  // The keys from the stage that is loading on, as far as any query sees them.
  int lead_;
};

}  // namespace deeppipe::cuda::long_attention
