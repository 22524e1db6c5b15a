// Launching a kernel, and combining values over its threads in a fixed order.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/cuda/check.h"
#include "runtime/cuda/kernels/hardware.cuh"
#include "runtime/cuda/kernels/kernels.h"

namespace deeppipe::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kBlock = 256;  // Threads, in most kernels.
inline constexpr size_t kSharedBytesByDefault = 48 << 10;

struct Grid {
  dim3 blocks;
  int threads = kBlock;
  size_t shared_bytes = 0;
};

inline dim3 Blocks(int64_t x, int64_t y = 1, int64_t z = 1) {
  return {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
}

template <typename Args>
void Launch(const Queue& queue, void (*kernel)(Args), const Grid& grid, const Args& args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (grid.shared_bytes > kSharedBytesByDefault) {
    Check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "asking for shared memory");
  }
  Check(StartKernel(kernel, grid.blocks, dim3(grid.threads), grid.shared_bytes, queue.stream, args),
        "launching a kernel");
}

__device__ __forceinline__ int Min(int a, int b) { return a < b ? a : b; }
__device__ __forceinline__ int Max(int a, int b) { return a > b ? a : b; }
__device__ __forceinline__ int Thread() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ __forceinline__ int Warps() { return static_cast<int>(blockDim.x / kWarp); }

// Blocks start in order. Counting them from the end makes a kernel begin with the rows that the
// product before it wrote last, which are still in the L2 cache, and end where the next one begins.
__device__ __forceinline__ unsigned FromTheEnd(unsigned block, unsigned blocks) {
  return blocks - 1 - block;
}

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines over each run of `lanes` lanes, a power of two. The whole warp calls it.
template <typename T, typename Combine>
__device__ __forceinline__ T OverLanes(int lanes, T value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

inline constexpr size_t kTeamSharedBytes = kWarp * sizeof(double);

// Combines over each team of `threads` threads, a power of two. The whole block calls it, and it
// uses the first kTeamSharedBytes of shared memory.
template <typename T, typename Combine>
__device__ __forceinline__ T OverTeam(int threads, T value, Combine combine) {
  value = OverLanes(threads, value, combine);
  if (threads <= kWarp) return value;
  T* of_warp = SharedMemory<T>();
  if (Lane() == 0) of_warp[Thread() / kWarp] = value;
  __syncthreads();
  const int first = (Thread() & -threads) / kWarp;
  value = of_warp[first];
  for (int warp = 1; warp < threads / kWarp; ++warp) value = combine(value, of_warp[first + warp]);
  __syncthreads();
  return value;
}

}  // namespace deeppipe::cuda
