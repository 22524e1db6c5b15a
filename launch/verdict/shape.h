// The models that `deeppipe verdict` trains.
#pragma once

#include <string>

#include "launch/verdict/jobs.h"

namespace deeppipe::verdict {

struct Shape {
  int layers = 0;  // In each stack.
  int hidden = 512;
  int ffn = 2048;
  int heads = 8;
  int vocabulary = 8000;
  int tokens = 1024;
  int microbatches = 2;
  int steps = 2;

  Words Keys() const;
  std::string Name() const;
  // The same depth and number of micro-batches, at sizes that take no time.
  Shape Tiny() const;
};

// The two whose speed we publish.
inline constexpr Shape kHeadlineShape = {.layers = 100};
inline constexpr Shape kWideShape = {.layers = 50, .hidden = 1024, .ffn = 4096, .heads = 16};
// The largest is not always the fastest, because a smaller one stays in the L2 cache.
inline constexpr int kMicrobatchSizes[] = {4096, 8192, 16384};

}  // namespace deeppipe::verdict
