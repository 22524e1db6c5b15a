// A thread's unit of work: eight neighbouring elements, which share one dropout draw.
//
// A whole, aligned group moves in 16-byte accesses, and any other one element by element. The
// arithmetic is the same either way, so results do not depend on addresses.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/bf16.h"
#include "runtime/cuda/kernels/threads.cuh"
#include "runtime/dropout.h"

namespace deeppipe::cuda {

inline constexpr int kGroup = kDrawsPerBlock;

template <typename T>
inline constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

struct Group {
  int row;
  int col;
  int count;  // Elements that exist: up to kGroup, and 0 or less past the end.
};

__device__ __forceinline__ Group GroupAt(const Tensor& tensor, int row, int col) {
  return {row, col, row < tensor.rows ? Min(tensor.cols - col, kGroup) : 0};
}

__device__ __forceinline__ Group InRow(Group group, int row) {
  return {row, group.col, group.count};
}

// With GridOver, gives each thread one group of a tensor.
__device__ __forceinline__ Group OwnGroup(const Tensor& tensor) {
  const unsigned index = FromTheEnd(blockIdx.x, gridDim.x) * kBlock + threadIdx.x;
  const unsigned per_row = (static_cast<unsigned>(tensor.cols) + kGroup - 1) / kGroup;
  return GroupAt(tensor, static_cast<int>(index / per_row),
                 static_cast<int>(index % per_row * kGroup));
}

inline Grid GridOver(const Tensor& tensor) {
  return {Blocks(CeilDiv(tensor.rows * CeilDiv(tensor.cols, kGroup), kBlock))};
}

inline bool IsBf16(const Tensor& tensor) { return tensor && tensor.dtype == DType::kBf16; }

__device__ __forceinline__ bool Given(const Tensor& tensor) { return tensor.data != nullptr; }

template <typename T>
__device__ __forceinline__ T* At(const Tensor& tensor, int row, int col = 0) {
  return reinterpret_cast<T*>(tensor.data) + (static_cast<int64_t>(row) * tensor.stride + col);
}

__device__ __forceinline__ bool IsAligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0;
}

struct Floats {
  float at[kGroup];

  __device__ __forceinline__ void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) at[i] += other.at[i];
  }
};

__device__ __forceinline__ float Dot(const Floats& a, const Floats& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

// sum + factor * values
__device__ __forceinline__ Floats AddScaled(Floats sum, float factor, const Floats& values) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) sum.at[i] += factor * values.at[i];
  return sum;
}

__device__ __forceinline__ Floats Scaled(float factor, Floats values) {
#pragma unroll
  for (float& value : values.at) value *= factor;
  return values;
}

// A group as memory holds it. Loading and widening are apart, so that loads can overlap.
template <typename T>
struct Packed {
  uint32_t words[kGroup * sizeof(T) / 4];
};

// Missing elements read as 0.
template <typename T>
__device__ __forceinline__ Packed<T> LoadPacked(const T* from, int count) {
  Packed<T> packed = {};
  if (count >= kGroup && IsAligned(from)) {
#pragma unroll
    for (size_t i = 0; i < sizeof(packed) / sizeof(uint4); ++i) {
      const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
      packed.words[4 * i] = vector.x;
      packed.words[4 * i + 1] = vector.y;
      packed.words[4 * i + 2] = vector.z;
      packed.words[4 * i + 3] = vector.w;
    }
    return packed;
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if constexpr (kIsBf16<T>) {
      if (i < count) packed.words[i / 2] |= uint32_t{from[i].bits} << (16 * (i % 2));
    } else {
      if (i < count) packed.words[i] = __float_as_uint(from[i]);
    }
  }
  return packed;
}

template <typename T>
__device__ __forceinline__ Floats Widen(const Packed<T>& packed) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if constexpr (kIsBf16<T>) {
      const uint32_t pair = packed.words[i / 2];
      values.at[i] = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    } else {
      values.at[i] = __uint_as_float(packed.words[i]);
    }
  }
  return values;
}

template <typename T>
__device__ __forceinline__ Packed<T> Narrow(const Floats& values) {
  Packed<T> packed;
#pragma unroll
  for (size_t i = 0; i < sizeof(packed) / 4; ++i) {
    if constexpr (kIsBf16<T>) {
      packed.words[i] = PackBf16(values.at[2 * i], values.at[2 * i + 1]);
    } else {
      packed.words[i] = __float_as_uint(values.at[i]);
    }
  }
  return packed;
}

template <typename T>
__device__ __forceinline__ void StorePacked(T* to, int count, const Packed<T>& packed) {
  if (count >= kGroup && IsAligned(to)) {
#pragma unroll
    for (size_t i = 0; i < sizeof(packed) / sizeof(uint4); ++i) {
      reinterpret_cast<uint4*>(to)[i] = uint4{packed.words[4 * i], packed.words[4 * i + 1],
                                              packed.words[4 * i + 2], packed.words[4 * i + 3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if constexpr (kIsBf16<T>) {
      if (i < count) to[i].bits = static_cast<uint16_t>(packed.words[i / 2] >> (16 * (i % 2)));
    } else {
      if (i < count) to[i] = __uint_as_float(packed.words[i]);
    }
  }
}

template <typename T>
__device__ __forceinline__ Floats Load(const T* from, int count) {
  return Widen(LoadPacked(from, count));
}

template <typename T>
__device__ __forceinline__ void Store(T* to, int count, const Floats& values) {
  StorePacked(to, count, Narrow<T>(values));
}

// On tensors. One that is left out reads as 0 and ignores stores.
template <typename T>
__device__ __forceinline__ Packed<T> LoadPacked(const Tensor& from, Group group) {
  if (!Given(from)) return {};
  return LoadPacked(At<T>(from, group.row, group.col), group.count);
}

template <typename T>
__device__ __forceinline__ Floats Load(const Tensor& from, Group group) {
  return Widen(LoadPacked<T>(from, group));
}

template <typename T>
__device__ __forceinline__ void Store(const Tensor& to, Group group, const Floats& values) {
  if (Given(to)) Store(At<T>(to, group.row, group.col), group.count, values);
}

inline constexpr size_t kStripSharedBytes = kBlock * sizeof(Floats);

// A block of kBlock threads covers a strip of kGroups groups, row after row, and each thread brings
// its own sums. Thread i gets the sum of the strip's column i, if there is one.
template <int kGroups>
__device__ __forceinline__ float OverStrip(const Floats& own) {
  constexpr int kCols = kGroups * kGroup;
  float* shared = SharedMemory<float>();
  Store(shared + Thread() * kGroup, kGroup, own);
  __syncthreads();
  float sum = 0;
  if (Thread() >= kCols) return sum;
#pragma unroll 8
  for (int row = 0; row < kBlock / kGroups; ++row) sum += shared[row * kCols + Thread()];
  return sum;
}

__device__ __forceinline__ void ApplyDropout(const Dropout& dropout, Group group, Floats& values) {
  if (dropout.threshold == 0) return;
  const auto draws = DropoutDraws(*dropout.batch, dropout.site,
                                  dropout.batch->first_row + group.row, group.col / kGroup);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    values.at[i] = DrawAt(draws, i) >= dropout.threshold ? values.at[i] * dropout.scale : 0.0F;
  }
}

}  // namespace deeppipe::cuda
