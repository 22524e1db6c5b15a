// Working memory that all parts of the model share. Nothing in it outlasts one forward or backward
// pass of a stage.
#pragma once

#include <span>

#include "model/spec.h"
#include "runtime/arena.h"

namespace deeppipe {

// What flows from one unit to the next, or its gradient. The two lie end to end, in fp32.
struct Flow {
  Tensor stream;  // The residual stream.
  Tensor memory;  // Inside the decoder of an encoder-decoder: the encoder's output.
};

struct ScratchOptions {
  bool backward = true;
  int logit_rows = 0;  // 0 where the vocabulary head does not run.
};

// Tensors have the capacity's rows.
struct Scratch {
  Flow flow;
  Flow d_flow;
  Tensor branch_output;             // An operand.
  std::span<std::byte> layer_kept;  // What one layer keeps, when no slot does.
  std::span<std::byte>
      sublayer_gradients;  // What one sublayer's B leaves for a W that follows at once.
  std::span<std::byte> during_backward;  // What one sublayer's B needs only while it runs.
  Tensor logits;
  Tensor d_logits;
  Tensor losses;          // [capacity, 2], as CrossEntropyArgs has them.
  Tensor position_table;  // Constant: see PositionTable.

  static Scratch Bind(Arena& arena, const ModelSpec& spec, const ScratchOptions& options);
};

}  // namespace deeppipe
