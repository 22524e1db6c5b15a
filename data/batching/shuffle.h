// Shuffles a range of numbers by a key. The order needs no memory, and is the same on every
// platform.
#pragma once

#include <bit>
#include <cstdint>

namespace deeppipe {

// A hash of two words, by SplitMix64's finaliser.
constexpr uint64_t MixWords(uint64_t key, uint64_t value) {
  uint64_t x = key + (value + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// A bijection of [0, size): a Feistel network on the next power of two, applied until the value
// is in range.
class Shuffle {
 public:
  // The identity.
  Shuffle() = default;
  Shuffle(int64_t size, uint64_t key)
      : size_(size), key_(key), bits_(static_cast<int>(std::bit_width(size_))) {}

  int64_t operator()(int64_t position) const {
    uint64_t value = position;
    if (size_ == 0) return position;
    do {
      value = Permute(value);
    } while (value >= size_);
    return static_cast<int64_t>(value);
  }

 private:
  static constexpr int kRounds = 4;

  uint64_t Permute(uint64_t value) const {
    const int low_bits = bits_ / 2;
    const uint64_t low_mask = (uint64_t{1} << low_bits) - 1;
    const uint64_t high_mask = (uint64_t{1} << (bits_ - low_bits)) - 1;
    uint64_t low = value & low_mask;
    uint64_t high = value >> low_bits;
    for (int round = 0; round < kRounds; round += 2) {
      high ^= MixWords(key_ + round, low) & high_mask;
      low ^= MixWords(key_ + round + 1, high) & low_mask;
    }
    return high << low_bits | low;
  }

  uint64_t size_ = 0;
  uint64_t key_ = 0;
  int bits_ = 0;
};

}  // namespace deeppipe
