// The Philox4x32 generator of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", SC
// 2011. All of deeppipe's random numbers come from it, on the host and on the device.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace deeppipe {

inline constexpr uint32_t kPhiloxFactor0 = 0xD2511F53;
inline constexpr uint32_t kPhiloxFactor1 = 0xCD9E8D57;
// Each round adds these to the key's two words.
inline constexpr uint32_t kPhiloxBump0 = 0x9E3779B9;
inline constexpr uint32_t kPhiloxBump1 = 0xBB67AE85;

struct PhiloxBlock {
  uint32_t words[4];
};

template <int kRounds>
DEEPPIPE_HOST_DEVICE constexpr PhiloxBlock Philox(PhiloxBlock block, uint32_t key0, uint32_t key1) {
  for (int round = 0; round < kRounds; ++round, key0 += kPhiloxBump0, key1 += kPhiloxBump1) {
    const uint64_t first = uint64_t{kPhiloxFactor0} * block.words[0];
    const uint64_t second = uint64_t{kPhiloxFactor1} * block.words[2];
    block = {
        {static_cast<uint32_t>(second >> 32) ^ block.words[1] ^ key0, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ block.words[3] ^ key1, static_cast<uint32_t>(first)}};
  }
  return block;
}

// What its authors' library, Random123, gives.
static_assert(Philox<7>({{1, 2, 3, 4}}, 5, 6).words[0] == 0xCCEB838B);
static_assert(Philox<10>({{1, 2, 3, 4}}, 5, 6).words[3] == 0x2D4623D0);

}  // namespace deeppipe
