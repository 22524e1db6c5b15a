// The interface through which a search gets its next tokens from the slices of the head.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "infer/beam_search.h"
#include "model/pass/decoding.h"
#include "parallel/comm/world.h"

namespace deeppipe {

class NextTokens {
 public:
  // What one rank has of the head.
  struct OwnHead {
    const ModelSpec& spec;
    std::vector<int> slices;  // In order.
    int32_t eos = 0;
  };
  // A hypothesis that wants a token.
  struct Asker {
    int row = 0;       // Its last one in the batch.
    uint64_t key = 0;  // Of its random numbers.
    bool may_end = true;
  };

  virtual ~NextTokens() = default;

  // Where the head writes, by slice. Only this rank's are set.
  virtual std::span<const SliceChoices> destinations() const = 0;
  // Follows the head's pass over this many rows.
  virtual void Download(int rows) = 0;
  // A collective, once the back end is idle. What it returns lasts until the next call.
  virtual std::vector<BeamSearch::Choices> Choose(World& world, std::span<const Asker> askers) = 0;
};

}  // namespace deeppipe
