// Takes the place of the product's file of this name, so that g++ compiles the kernels for the SIMT
// shim. Layouts follow the PTX manual's sections on ldmatrix, movmatrix and mma.m16n8k16.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstdint>

#include "runtime/bf16.h"
#include "tests/cuda/doubles/device.h"
#include "tests/cuda/doubles/require.h"
#include "tests/cuda/shim/simt.h"

#undef __forceinline__
#define __forceinline__ inline
#undef __launch_bounds__
#define __launch_bounds__(...)

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline void __syncthreads() { deeppipe::simt::MeetBlock(); }
inline void __syncwarp() { deeppipe::simt::MeetWarp(nullptr, nullptr); }

template <typename T>
[[gnu::noinline]] T __shfl_sync(unsigned mask, T value, int source) {
  using deeppipe::simt::Parcels;
  deeppipe::doubles::Require(mask == 0xFFFFFFFF, "the shim shuffles over whole warps");
  struct Parcel {
    T given;
    int source;
    T taken;
  } parcel = {value, source, {}};
  deeppipe::simt::MeetWarp(&parcel, [](const Parcels& lanes) {
    for (void* lane : lanes) {
      auto* own = static_cast<Parcel*>(lane);
      own->taken = static_cast<Parcel*>(lanes.at(own->source))->given;
    }
  });
  return parcel.taken;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

namespace deeppipe::cuda {

template <typename Args>
cudaError_t StartKernel(void (*kernel)(Args), dim3 blocks, dim3 threads, size_t shared_bytes,
                        cudaStream_t stream, Args args) {
  return doubles::LaunchKernel(reinterpret_cast<const void*>(kernel),
                               {blocks, threads, shared_bytes}, stream,
                               [kernel, args] { kernel(args); });
}

inline constexpr bool kTightRegisters = false;

template <typename T>
T* SharedMemory() {
  return static_cast<T*>(simt::SharedMemory());
}

inline uint32_t PackBf16(float low, float high) {
  return ToBf16(low).bits | uint32_t{ToBf16(high).bits} << 16;
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline void CopyAsync(void* shared, const void* global) { simt::StartCopy(shared, global); }
inline void CopyAsyncOrZero(void* shared, const void* global, bool wanted) {
  static constexpr uint4 kZeros = {};
  simt::StartCopy(shared, wanted ? global : &kZeros);
}
inline void WaitForCopies() { simt::FinishCopies(); }
// It reads the address, so that ASan checks it.
inline void PrefetchLine(const void* global) { *static_cast<const volatile char*>(global); }

template <bool kTransposed>
[[gnu::noinline]] uint4 LoadMatrices(const void* shared_row) {
  struct Parcel {
    const uint4* row;
    uint32_t pairs[4];
  } parcel = {static_cast<const uint4*>(shared_row), {}};
  simt::MeetWarp(&parcel, [](const simt::Parcels& lanes) {
    std::array<std::array<uint16_t, 8>, simt::kLanes> rows;
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      const uint4 row = *static_cast<Parcel*>(lanes[lane])->row;
      rows[lane] = std::bit_cast<std::array<uint16_t, 8>>(row);
    }
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int along) -> uint32_t {
          return kTransposed ? rows[8 * matrix + along][lane / 4]
                             : rows[8 * matrix + lane / 4][along];
        };
        static_cast<Parcel*>(lanes[lane])->pairs[matrix] =
            element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
  return {parcel.pairs[0], parcel.pairs[1], parcel.pairs[2], parcel.pairs[3]};
}

[[gnu::noinline]] inline uint32_t TransposeMatrix(uint32_t pair) {
  struct Parcel {
    uint32_t given;
    uint32_t taken;
  } parcel = {pair, 0};
  simt::MeetWarp(&parcel, [](const simt::Parcels& lanes) {
    const auto element = [&](int row, int col) {
      return static_cast<Parcel*>(lanes[4 * row + col / 2])->given >> (col % 2 * 16) & 0xFFFF;
    };
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      static_cast<Parcel*>(lanes[lane])->taken =
          element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16;
    }
  });
  return parcel.taken;
}

struct MultiplyAddParcel {
  uint32_t a[4];
  uint32_t b[2];
  float sums[4];
};

// It touches nothing but registers, so it needs no checks.
[[gnu::no_sanitize("address", "undefined")]] inline void MultiplyAddWarp(
    const simt::Parcels& lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < simt::kLanes; ++lane) {
    const auto& parcel = *static_cast<MultiplyAddParcel*>(lanes[lane]);
    const int group = lane / 4;
    const int place = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      a[group + i / 2 % 2 * 8][place + i % 2 + i / 4 * 8] =
          __builtin_bit_cast(float, parcel.a[i / 2] >> (i % 2 * 16) << 16);
    }
    for (int i = 0; i < 4; ++i) {
      b[place + i % 2 + i / 2 * 8][group] =
          __builtin_bit_cast(float, parcel.b[i / 2] >> (i % 2 * 16) << 16);
    }
  }
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) product[row][col] += a[row][k] * b[k][col];
    }
  }
  for (int lane = 0; lane < simt::kLanes; ++lane) {
    float* sums = static_cast<MultiplyAddParcel*>(lanes[lane])->sums;
    for (int i = 0; i < 4; ++i) sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

[[gnu::noinline]] inline void MultiplyAdd(float* sums, uint4 a, uint32_t b_low, uint32_t b_high) {
  MultiplyAddParcel parcel = {
      {a.x, a.y, a.z, a.w}, {b_low, b_high}, {sums[0], sums[1], sums[2], sums[3]}};
  simt::MeetWarp(&parcel, MultiplyAddWarp);
  for (int i = 0; i < 4; ++i) sums[i] = parcel.sums[i];
}

}  // namespace deeppipe::cuda
