// Working memory that all parts of the model share. Nothing in it outlasts one forward or backward
// pass of a stage.
#pragma once

#include <span>

#include "runtime/tensor.h"

namespace deeppipe {

// What flows from one unit to the next, or its gradient. A message is the stream and at most one of
// the others, so those two share the memory that follows it. All are fp32, but for the encoder's
// output on its way forward, which is an operand.
struct Flow {
  Tensor stream;      // The residual stream. Inside the head, it is the head's input.
  Tensor memory;      // Inside the decoder of an encoder-decoder: the encoder's output.
  Tensor logit_sums;  // Inside the head.
  // Between the layers of a scheme with a wide stream, that takes the place of `stream`. The scheme
  // lays its planes out as it likes.
  std::span<std::byte> wide;
};

// Tensors have the capacity's rows.
struct Scratch {
  Flow flow;
  Flow d_flow;
  Tensor branch_output;             // An operand.
  std::span<std::byte> layer_kept;  // What one layer keeps, when no slot does.
  std::span<std::byte>
      sublayer_gradients;            // What one sublayer's B leaves for a W that follows at once.
  std::span<std::byte> within_pass;  // What one sublayer's F or B needs only while it runs.
  Tensor logits;                     // Of one slice, for a block of rows.
  Tensor exponentials;               // An operand, with such a block for each of the last slices.
  Tensor shifts;                     // For each of its rows.
  Tensor losses;                     // [capacity, 2], as CrossEntropyArgs has them.
  Tensor joined_keys;                // An operand with a window's rows, in training on slices.
  Tensor position_table;             // Constant: see PositionTable.
};

}  // namespace deeppipe
