// A packed micro-batch as the model reads it.
#pragma once

#include <cstdint>

#include "model/spec/stack.h"
#include "runtime/arena.h"
#include "runtime/operations.h"

namespace deeppipe {

// What one stack reads. Each array but `windows` has an entry for every row of the capacity.
struct BatchSide {
  int32_t* tokens = nullptr;
  int32_t* positions = nullptr;  // From 0 in each sentence.
  int32_t* rows_by_token = nullptr;
  RowSpan* sentences = nullptr;
  int32_t* windows = nullptr;  // From IndexWindows.
  int rows = 0;                // How many to compute.
};

// The same layout serves the host's copy and the back end's, so one upload moves it.
struct Batch {
  BatchHeader* header = nullptr;
  BatchSide encoder;
  BatchSide decoder;
  int32_t* targets = nullptr;  // For the rows of the last stack.
  // These two are for a slice: the decoder's keys as attention takes them, and their index.
  RowSpan* keys = nullptr;
  int32_t* key_windows = nullptr;

  static Batch Bind(Arena& arena, int capacity, int window_slices = 1) {
    const auto side = [&] {
      return BatchSide{arena.Take<int32_t>(capacity),
                       arena.Take<int32_t>(capacity),
                       arena.Take<int32_t>(capacity),
                       arena.Take<RowSpan>(capacity),
                       arena.Take<int32_t>(WindowsIn(capacity)),
                       capacity};
    };
    Batch batch = {arena.Take<BatchHeader>(1), side(), side(), arena.Take<int32_t>(capacity)};
    if (window_slices == 1) return batch;
    batch.keys = arena.Take<RowSpan>(capacity);
    batch.key_windows = arena.Take<int32_t>(WindowsIn(capacity * window_slices));
    return batch;
  }

  static int64_t Bytes(int capacity, int window_slices) {
    Arena counter;
    Bind(counter, capacity, window_slices);
    return counter.used();
  }

  const BatchSide& side(Stack stack) const { return stack == Stack::kEncoder ? encoder : decoder; }
  BatchSide& side(Stack stack) { return stack == Stack::kEncoder ? encoder : decoder; }
};

}  // namespace deeppipe
