// What the kernels of causal attention over long sequences share. They follow the design of Dao's
// "FlashAttention-2", arXiv:2307.08691, in bf16.
//
// A block owns a window of packed rows and one head, and computes every tile that starts in that
// window. Its four warps each have a few strips of 16 of the tile's rows. The other side's rows
// stream through shared memory in stages, and the next stage loads while one is multiplied.
#pragma once

#include "runtime/cuda/kernels/tiles.cuh"

namespace deeppipe::cuda::long_attention {

inline constexpr int kThreads = 4 * kWarp;
inline constexpr float kLog2E = 1.44269504F;

// Both the tile and a stage are counted in squares of 16 rows.
template <int kHeadWidth, int kWarpStrips, int kStageSquares>
struct Tiling {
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

// The block starts to load kRows rows of a head from `offset` on, with zeros after the sequence.
template <typename Shape, int kRows>
__device__ __forceinline__ void Fetch(Bf16* to, const Tensor& from, RowSpan sequence, int offset,
                                      int head) {
  constexpr int kThreadsPerRow = Shape::kWidth / kGroup;
  const int col = Thread() % kThreadsPerRow * kGroup;
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kThreadsPerRow) {
    const int row = first + Thread() / kThreadsPerRow;
    Bf16* place = to + (row * Shape::kStride + col);
    if (offset + row < sequence.length) {
      CopyAsync(place, At<Bf16>(from, sequence.first + offset + row, head * Shape::kWidth + col));
    } else {
      *reinterpret_cast<uint4*>(place) = uint4{};
    }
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

// scores += (the warp's rows of `own`) stage^T
template <typename Shape>
__device__ __forceinline__ void AddScores(typename Shape::Scores& scores, const Bf16* own,
                                          const Bf16* stage) {
#pragma unroll
  for (int col = 0; col < Shape::kWidth; col += kTile) {
    uint4 left[Shape::kStrips];
#pragma unroll
    for (int s = 0; s < Shape::kStrips; ++s) {
      left[s] = Square<Shape, false>(own, Warp() * Shape::kWarpRows + s * kTile, col);
    }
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
template <typename Shape>
__device__ __forceinline__ void Emit(const typename Shape::Sums& sums, const Tensor& to,
                                     RowSpan sequence, int offset, int head) {
  ForEachElement(sums, [&](int s, int f, int e) {
    const int row = offset + s * kTile + RowOf(e);
    if (e % 2 != 0 || row >= sequence.length) return;
    Bf16* pair = At<Bf16>(to, sequence.first + row, head * Shape::kWidth + f * kTile + ColOf(e));
    *reinterpret_cast<uint32_t*>(pair) = PackBf16(sums[s][f].at[e], sums[s][f].at[e + 1]);
  });
}

// Calls visit(sequence, offset) for each tile that starts in the window, and returns the window's
// rows after the last sequence.
template <typename Shape, typename Visit>
__device__ __forceinline__ RowSpan ForTilesIn(const AttentionArgs& args, unsigned window,
                                              Visit visit) {
  const int start = static_cast<int>(window) * Shape::kTileRows;
  const int end = Min(start + Shape::kTileRows, args.q.rows);
  const int count = args.batch->sequences;
  int used = start;
  for (int index = args.query_windows[start / kWindowRows]; index < count && used < end; ++index) {
    const RowSpan sequence = args.queries[index];
    const int offset =
        (used - sequence.first + Shape::kTileRows - 1) / Shape::kTileRows * Shape::kTileRows;
    if (offset < sequence.length) {
      visit(sequence, offset);
      __syncthreads();
    }
    used = sequence.first + sequence.length;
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
Grid GridOf(const AttentionArgs& args, int heads, size_t shared_bytes) {
  return {Blocks(heads, CeilDiv(args.q.rows, Shape::kTileRows)), kThreads, shared_bytes};
}

// The head of the keys and values that a query head reads.
__device__ __forceinline__ int KeyHeadOf(const AttentionArgs& args, int head) {
  return head / (args.q.cols / args.k.cols);
}

// Calls multiply(keys, values, first key) for each stage that the warp's queries see. The tile's
// own tensors must be on their way.
template <typename Shape, typename Multiply>
__device__ __forceinline__ void StreamKeys(const AttentionArgs& args, RowSpan sequence, int offset,
                                           Multiply multiply) {
  const int head = KeyHeadOf(args, static_cast<int>(blockIdx.x));
  const auto fetch = [&](int turn) {
    const int key = turn * Shape::kStageRows;
    Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 0), args.k, sequence, key, head);
    Fetch<Shape, Shape::kStageRows>(Shape::Stage(turn, 1), args.v, sequence, key, head);
  };
  const int keys = Min(offset + Shape::kTileRows, sequence.length);
  const int own = offset + Warp() * Shape::kWarpRows;
  fetch(0);
#pragma unroll 1
  for (int turn = 0; turn * Shape::kStageRows < keys; ++turn) {
    const int key = turn * Shape::kStageRows;
    AwaitStage();
    if (key + Shape::kStageRows < keys) fetch(turn + 1);
    if (own < keys && key < own + Shape::kWarpRows) {
      multiply(Shape::Stage(turn, 0), Shape::Stage(turn, 1), key);
    }
  }
}

}  // namespace deeppipe::cuda::long_attention
