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
  int vocabulary = 8000;  // With 0, the corpus decides it.
  int tokens = 1024;
  int microbatches = 2;
  int steps = 2;
  // If this is set, it is a Llama language model on sequences of this length, and not a translator.
  int sequence_tokens = 0;

  Words Keys() const;
  std::string Name() const;
  // The same depth and number of micro-batches, at sizes that take no time.
  Shape Tiny() const;
};

// The two whose speed we publish.
inline constexpr Shape kHeadlineShape = {.layers = 100};
inline constexpr Shape kWideShape = {.layers = 50, .hidden = 1024, .ffn = 4096, .heads = 16};
inline constexpr Shape kLanguageShape = {.layers = 48,
                                         .hidden = 1024,
                                         .ffn = 2816,
                                         .heads = 16,
                                         .vocabulary = 32000,
                                         .sequence_tokens = 2048};
inline constexpr int kSequenceLengths[] = {2048, 8192};
// The largest is not always the fastest, because a smaller one stays in the L2 cache.
inline constexpr int kMicrobatchSizes[] = {4096, 8192, 16384};

}  // namespace deeppipe::verdict
