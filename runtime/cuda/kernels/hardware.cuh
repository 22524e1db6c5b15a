// All that the kernels use of nvcc and PTX beyond plain CUDA C++. The tests' SIMT shim replaces
// this one file.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace deeppipe::cuda {

template <typename Args>
cudaError_t StartKernel(void (*kernel)(Args), dim3 blocks, dim3 threads, size_t shared_bytes,
                        cudaStream_t stream, Args args) {
  void* arguments[] = {&args};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, arguments,
                          shared_bytes, stream);
}

// Whether a kernel may be held to the registers that just suffice for it on an H100. Another
// release of nvcc might need one more, and the spill would fail the build.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900 && __CUDACC_VER_MAJOR__ == 13 && \
    __CUDACC_VER_MINOR__ == 0 && __CUDACC_VER_BUILD__ == 88
inline constexpr bool kTightRegisters = true;
#else
inline constexpr bool kTightRegisters = false;
#endif

// The block's dynamic shared memory.
template <typename T>
__device__ __forceinline__ T* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// Rounds two values to nearest even.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// 2^x within 2 ulp, in one instruction. exp2f takes three more, to keep denormal results.
__device__ __forceinline__ float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 aligned bytes, which has arrived after this thread's WaitForCopies.
__device__ __forceinline__ void CopyAsync(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(SharedAddress(shared)), "l"(__cvta_generic_to_global(global))
               : "memory");
}

// The same if `wanted`. Otherwise it reads nothing, and zeros arrive.
__device__ __forceinline__ void CopyAsyncOrZero(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(__cvta_generic_to_global(global)),
                 "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Asks for a line of global memory to be brought into the L2 cache, and does not wait.
__device__ __forceinline__ void PrefetchLine(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global)));
}

// The warp loads four 8x8 matrices of bf16. Lane 8 m + r names row r of matrix m. From each matrix,
// lane 4 r + c gets elements 2 c and 2 c + 1 of row r, or of column r when transposed.
template <bool kTransposed>
__device__ __forceinline__ uint4 LoadMatrices(const void* shared_row) {
  uint4 pairs;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(SharedAddress(shared_row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(SharedAddress(shared_row))
                 : "memory");
  }
  return pairs;
}

// The warp transposes an 8x8 matrix of bf16, of which lane 4 r + c holds elements 2 c and 2 c + 1
// of row r, before and after.
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t pair) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

// The warp adds a b to `sums` on the tensor cores: a is 16x16, b is 16x8, and a lane has four sums.
__device__ __forceinline__ void MultiplyAdd(float* sums, uint4 a, uint32_t b_low, uint32_t b_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

}  // namespace deeppipe::cuda
