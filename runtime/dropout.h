// The definition of a dropout mask, shared by the host and the device.
#pragma once

#include <cstdint>

#include "runtime/operations.h"
#include "runtime/philox.h"

namespace deeppipe {

inline constexpr int kPhiloxRounds = 7;
inline constexpr int kDrawsPerBlock = 8;

// Eight 16-bit draws, for columns [8 * block, 8 * block + 8) of a row. Draw i is in word i / 2,
// the low half first. An element is kept when its draw is at least `Dropout::threshold`.
DEEPPIPE_HOST_DEVICE inline PhiloxBlock DropoutDraws(const BatchHeader& batch, uint32_t site,
                                                     uint32_t row, uint32_t block) {
  return Philox<kPhiloxRounds>({{block, row, site, batch.microbatch}}, batch.dropout_key[0],
                               batch.dropout_key[1]);
}

DEEPPIPE_HOST_DEVICE inline uint32_t DrawAt(const PhiloxBlock& draws, int index) {
  return (draws.words[index / 2] >> (16 * (index % 2))) & 0xFFFF;
}

}  // namespace deeppipe
