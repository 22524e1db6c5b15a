#include "runtime/random.h"

#include <cmath>
#include <numbers>

#include "runtime/philox.h"

namespace deeppipe {

std::array<uint32_t, 4> RandomBits(uint64_t seed, uint64_t stream, uint64_t index) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  const PhiloxBlock counter = {{low(index), high(index), low(stream), high(stream)}};
  return std::to_array(Philox<10>(counter, low(seed), high(seed)).words);
}

// The Box-Muller transform. Each uniform number is the middle of its interval, so none is 0.
std::array<float, 4> RandomNormals(uint64_t seed, uint64_t stream, uint64_t index) {
  const std::array<uint32_t, 4> bits = RandomBits(seed, stream, index);
  const auto uniform = [&](size_t i) { return (static_cast<float>(bits[i]) + 0.5F) * 0x1p-32F; };
  std::array<float, 4> normals = {};
  for (size_t i = 0; i < normals.size(); i += 2) {
    const float angle = 2 * std::numbers::pi_v<float> * uniform(i);
    const float radius = std::sqrt(-2 * std::log(uniform(i + 1)));
    normals[i] = radius * std::sin(angle);
    normals[i + 1] = radius * std::cos(angle);
  }
  return normals;
}

// FNV-1a, because std::hash differs between standard libraries.
uint64_t StreamNamed(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : name) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001B3;
  return hash;
}

}  // namespace deeppipe
