// Gives every use of dropout a number that depends on its place in the model, and not on the
// layout.
#pragma once

#include <cstdint>

#include "model/spec/stack.h"

namespace deeppipe {

constexpr uint32_t EmbeddingSite(Stack stack) { return static_cast<uint32_t>(stack); }

// The site of a sublayer's output. The next number is for dropout inside its branch. Stored runs
// depend on the numbers of the first three kinds of sublayer, so further kinds get numbers above
// those of the deepest model.
constexpr uint32_t SublayerSite(LayerId layer, int kind) {
  constexpr uint32_t kBlock = 1 << 24;
  const uint32_t place = 2 * layer.index + static_cast<uint32_t>(layer.stack);
  return kBlock * (kind / 3) + 2 + 2 * (3 * place + kind % 3);
}

}  // namespace deeppipe
