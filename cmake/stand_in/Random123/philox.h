// Takes the place of the Random123 library on systems that do not package it. It implements
// Philox4x32 (Salmon et al., SC 2011) under that library's names, and gives the same bits.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define R123_CUDA_DEVICE __host__ __device__
#else
#define R123_CUDA_DEVICE
#endif

#define PHILOX_M4x32_0 0xD2511F53U
#define PHILOX_M4x32_1 0xCD9E8D57U
#define PHILOX_W32_0 0x9E3779B9U
#define PHILOX_W32_1 0xBB67AE85U

// NOLINTBEGIN(readability-identifier-naming, modernize-avoid-c-arrays)
struct philox4x32_ctr_t {
  uint32_t v[4];
};

struct philox4x32_key_t {
  uint32_t v[2];
};

R123_CUDA_DEVICE constexpr philox4x32_ctr_t philox4x32_R(unsigned rounds, philox4x32_ctr_t counter,
                                                         philox4x32_key_t key) {
  for (unsigned round = 0; round < rounds; ++round) {
    const uint64_t first = uint64_t{PHILOX_M4x32_0} * counter.v[0];
    const uint64_t second = uint64_t{PHILOX_M4x32_1} * counter.v[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.v[1] ^ key.v[0],
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.v[3] ^ key.v[1],
                static_cast<uint32_t>(first)}};
    key = {{key.v[0] + PHILOX_W32_0, key.v[1] + PHILOX_W32_1}};
  }
  return counter;
}
// NOLINTEND(readability-identifier-naming, modernize-avoid-c-arrays)

// What Random123 itself gives.
static_assert(philox4x32_R(7, {{1, 2, 3, 4}}, {{5, 6}}).v[0] == 0xCCEB838B);
static_assert(philox4x32_R(10, {{1, 2, 3, 4}}, {{5, 6}}).v[3] == 0x2D4623D0);
