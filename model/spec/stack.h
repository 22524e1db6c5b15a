// Names the places in a model: its two stacks, their depths, and one layer or a range of layers.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace deeppipe {

enum class Stack : uint8_t { kEncoder, kDecoder };
inline constexpr Stack kStacks[] = {Stack::kEncoder, Stack::kDecoder};

constexpr std::string_view NameOf(Stack stack) {
  return stack == Stack::kEncoder ? "encoder" : "decoder";
}

struct Depth {
  int encoder = 0;
  int decoder = 0;

  int of(Stack stack) const { return stack == Stack::kEncoder ? encoder : decoder; }
  int total() const { return encoder + decoder; }
  bool has_both() const { return encoder > 0 && decoder > 0; }
  int SublayersInLayerOf(Stack stack) const {
    return stack == Stack::kDecoder && has_both() ? 3 : 2;
  }
};

struct LayerId {
  Stack stack = Stack::kEncoder;
  int index = 0;  // From 0 within the stack.

  // The layer's number when the encoder's layers are counted first, and then the decoder's.
  int Number(Depth depth) const { return stack == Stack::kEncoder ? index : depth.encoder + index; }
  // How the names of its tensors begin, such as "decoder.layers.7.".
  std::string Prefix() const { return fmt::format("{}{}.", LayersPrefix(stack), index); }
  static std::string LayersPrefix(Stack stack) { return fmt::format("{}.layers.", NameOf(stack)); }
};

struct Range {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  bool Contains(int index) const { return first <= index && index < end(); }
  // The indices that `units` shares with this range, counted from this range's first.
  Range PartIn(Range units) const {
    const int from = std::clamp(units.first, first, end());
    return {from - first, std::clamp(units.end(), from, end()) - from};
  }
};

}  // namespace deeppipe
