// One warp's products of 16-row tiles: on tensor cores in bf16, and by plain fp32 arithmetic
// otherwise. Both leave their sums in the tensor cores' layout, so attention is written once.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {

inline constexpr int kTile = 16;

// A lane's share of a 16x16 matrix: two rows, and four columns of each.
inline constexpr int kFragmentSize = kTile * kTile / kWarp;
struct Fragment {
  float at[kFragmentSize];
};

// Which of the lane's two rows an element is in.
__device__ __forceinline__ int HalfOf(int element) { return element / 2 % 2; }
__device__ __forceinline__ int RowOfHalf(int half) { return Lane() / 4 + 8 * half; }
__device__ __forceinline__ int RowOf(int element) { return RowOfHalf(HalfOf(element)); }
__device__ __forceinline__ int ColOf(int element) {
  return 2 * (Lane() % 4) + element % 2 + 8 * (element / 4);
}
inline constexpr int kLanesPerRow = 4;

__device__ __forceinline__ void StorePair(Bf16* to, float first, float second) {
  *reinterpret_cast<uint32_t*>(to) = PackBf16(first, second);
}
__device__ __forceinline__ void StorePair(float* to, float first, float second) {
  *reinterpret_cast<float2*>(to) = float2{first, second};
}

// A lane's share of 16 rows by up to 64 columns. Wider heads take several panels, so that no
// kernel's registers depend on the width.
inline constexpr int kPanelFragments = 4;
inline constexpr int kPanelCols = kPanelFragments * kTile;
struct Panel {
  Fragment at[kPanelFragments];
};

struct HeadShape {
  int width;
  float scale;
  bool whole_vectors;  // In every tensor, each head's rows are made of aligned 16-byte pieces.
  int tiles;           // Those that each warp has in shared memory.
  int group;           // The query heads that share a head of keys.
};

inline bool HaveWholeVectors(int width, std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [width](const Tensor& tensor) {
    const auto row_bytes = static_cast<uintptr_t>((tensor.stride | width) * SizeOf(tensor.dtype));
    return (reinterpret_cast<uintptr_t>(tensor.data) | row_bytes) % sizeof(uint4) == 0;
  });
}

// 16 rows of one head in shared memory, with zeros up to a multiple of 16 columns.
template <typename T>
class Tile {
 public:
  static constexpr int kVector = sizeof(uint4) / sizeof(T);

  // The extra 16 bytes put a column's rows in different banks.
  static constexpr int Stride(int width) { return (width + kTile - 1) / kTile * kTile + kVector; }
  static constexpr size_t Bytes(int width) { return sizeof(T) * kTile * Stride(width); }

  // The warp's tile number `index`.
  __device__ Tile(int index, HeadShape head)
      : data_(SharedMemory<T>() + (Warp() * head.tiles + index) * kTile * Stride(head.width)),
        width_(head.width),
        stride_(Stride(head.width)),
        whole_vectors_(head.whole_vectors) {}

  __device__ int width() const { return width_; }
  __device__ int padded_width() const { return stride_ - kVector; }
  __device__ T* At(int row, int col) const { return data_ + (row * stride_ + col); }

  // Starts to load `rows` of a head, and zeros after them. AwaitTiles ends it.
  __device__ __forceinline__ void Fetch(const Tensor& from, RowSpan rows, int head) const {
    const T* source = cuda::At<T>(from, rows.first, head * width_);
    if (!whole_vectors_) {
#pragma unroll 1
      for (int i = Lane(); i < kTile * padded_width(); i += kWarp) {
        const int row = i % kTile;
        const int col = i / kTile;
        *At(row, col) = row < rows.length && col < width_ ? source[row * from.stride + col] : T{};
      }
      return;
    }
#pragma unroll 1
    for (int line = 0; line < padded_width(); line += kLanesPerLine * kVector) {
      const int col = line + Lane() % kLanesPerLine * kVector;
      if (col >= padded_width()) break;
#pragma unroll
      for (int pass = 0; pass < kTile / kLinesPerWarp; ++pass) {
        const int row = pass * kLinesPerWarp + Lane() / kLanesPerLine;
        if (row < rows.length && col < width_) {
          CopyAsync(At(row, col), source + (row * from.stride + col));
        } else {
          *reinterpret_cast<uint4*>(At(row, col)) = uint4{};
        }
      }
    }
  }

  // Writes a panel to a head's columns from `first_col` on. It passes through this tile, which
  // turns a lane's scattered pairs into whole groups.
  __device__ __forceinline__ void Emit(const Panel& panel, int first_col, const Tensor& to,
                                       RowSpan rows, int head) const {
    __syncwarp();
#pragma unroll
    for (int f = 0; f < kPanelFragments; ++f) {
      if (first_col + f * kTile >= width_) break;
#pragma unroll
      for (int e = 0; e < kFragmentSize; e += 2) {
        StorePair(At(RowOf(e), f * kTile + ColOf(e)), panel.at[f].at[e], panel.at[f].at[e + 1]);
      }
    }
    __syncwarp();
    T* target = cuda::At<T>(to, rows.first, head * width_ + first_col);
    const int cols = Min(width_ - first_col, kPanelCols);
    if (whole_vectors_) {
#pragma unroll 1
      for (int line = 0; line < cols; line += kLanesPerLine * kVector) {
        const int col = line + Lane() % kLanesPerLine * kVector;
        if (col >= cols) break;
#pragma unroll
        for (int pass = 0; pass < kTile / kLinesPerWarp; ++pass) {
          const int row = pass * kLinesPerWarp + Lane() / kLanesPerLine;
          const uint4 vector = *reinterpret_cast<const uint4*>(At(row, col));
          if (row < rows.length)
            *reinterpret_cast<uint4*>(target + (row * to.stride + col)) = vector;
        }
      }
    } else {
#pragma unroll 1
      for (int col = Lane() / kTile; col < cols; col += kWarp / kTile) {
        const int row = Lane() % kTile;
        if (row < rows.length) target[row * to.stride + col] = *At(row, col);
      }
    }
    __syncwarp();
  }

  // After Emit, adds the emitted rows into `sums`. Lane i has the panel's columns 2 i and 2 i + 1.
  __device__ __forceinline__ void AddEmittedRows(int first_col, int rows, float2& sums) const {
    if (first_col + 2 * Lane() < width_) {
#pragma unroll 4
      for (int row = 0; row < rows; ++row) {
        const float2 pair = LoadPair(At(row, 2 * Lane()));
        sums.x += pair.x;
        sums.y += pair.y;
      }
    }
    __syncwarp();
  }

 private:
  static __device__ float2 LoadPair(const T* from) {
    if constexpr (kIsBf16<T>) {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(from);
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
    } else {
      return *reinterpret_cast<const float2*>(from);
    }
  }

  // Eight lanes move 128 bytes of a row, which is a line of the cache.
  static constexpr int kLanesPerLine = 8;
  static constexpr int kLinesPerWarp = kWarp / kLanesPerLine;

  T* data_;
  int width_;
  int stride_;
  bool whole_vectors_;
};

__device__ __forceinline__ void AwaitTiles() {
  WaitForCopies();
  __syncwarp();
}

// The 16x16 square at `col`, as its quarters: top left, bottom left, top right, bottom right.
template <bool kTransposed>
__device__ __forceinline__ uint4 LoadSquare(const Tile<Bf16>& tile, int col) {
  return LoadMatrices<kTransposed>(tile.At(Lane() % kTile, col + Lane() / kTile * 8));
}

// a b^T
__device__ __forceinline__ Fragment DotRows(const Tile<Bf16>& a, const Tile<Bf16>& b) {
  Fragment sums = {};
#pragma unroll 4
  for (int col = 0; col < a.padded_width(); col += kTile) {
    const uint4 left = LoadSquare<false>(a, col);
    const uint4 right = LoadSquare<false>(b, col);
    MultiplyAdd(sums.at, left, right.x, right.z);
    MultiplyAdd(sums.at + 4, left, right.y, right.w);
  }
  return sums;
}

__device__ __forceinline__ Fragment DotRows(const Tile<float>& a, const Tile<float>& b) {
  Fragment sums = {};
#pragma unroll 1
  for (int col = 0; col < a.width(); col += 4) {
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) {
      const float4 x = *reinterpret_cast<const float4*>(a.At(RowOf(e), col));
      const float4 y = *reinterpret_cast<const float4*>(b.At(ColOf(e), col));
      sums.at[e] += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
    }
  }
  return sums;
}

// A fragment in bf16, as its quarters in LoadSquare's order.
__device__ __forceinline__ uint4 PackSquare(const Fragment& fragment) {
  const float* w = fragment.at;
  return {PackBf16(w[0], w[1]), PackBf16(w[2], w[3]), PackBf16(w[4], w[5]), PackBf16(w[6], w[7])};
}

__device__ __forceinline__ uint4 TransposeSquare(uint4 square) {
  return {TransposeMatrix(square.x), TransposeMatrix(square.z), TransposeMatrix(square.y),
          TransposeMatrix(square.w)};
}

// panel += weights tile, over the tile's columns from `first_col` on
__device__ __forceinline__ void AddWeightedRows(Panel& panel, uint4 weights, const Tile<Bf16>& tile,
                                                int first_col) {
#pragma unroll
  for (int f = 0; f < kPanelFragments; ++f) {
    if (first_col + f * kTile >= tile.width()) break;
    const uint4 right = LoadSquare<true>(tile, first_col + f * kTile);
    MultiplyAdd(panel.at[f].at, weights, right.x, right.y);
    MultiplyAdd(panel.at[f].at + 4, weights, right.z, right.w);
  }
}

__device__ __forceinline__ void AddWeightedRows(Panel& panel, const Fragment& weights,
                                                const Tile<Bf16>& tile, int first_col) {
  AddWeightedRows(panel, PackSquare(weights), tile, first_col);
}

__device__ __forceinline__ void AddWeightedRows(Panel& panel, const Fragment& weights,
                                                const Tile<float>& tile, int first_col) {
  // A row's weights lie in four lanes, which take turns to share theirs.
#pragma unroll 1
  for (int turn = 0; turn < kLanesPerRow; ++turn) {
    const int owner = Lane() - Lane() % kLanesPerRow + turn;
#pragma unroll
    for (int i = 0; i < kFragmentSize / 2; ++i) {
      const int top = i % 2 + 4 * (i / 2);  // An element of the upper row.
      const float weight[2] = {__shfl_sync(kAllLanes, weights.at[top], owner),
                               __shfl_sync(kAllLanes, weights.at[top + 2], owner)};
      const float* row = tile.At(2 * turn + i % 2 + 8 * (i / 2), first_col);
#pragma unroll
      for (int f = 0; f < kPanelFragments; ++f) {
        if (first_col + f * kTile >= tile.width()) break;
#pragma unroll
        for (int e = 0; e < kFragmentSize; ++e) {
          panel.at[f].at[e] += weight[HalfOf(e)] * row[f * kTile + ColOf(e)];
        }
      }
    }
  }
}

}  // namespace deeppipe::cuda
