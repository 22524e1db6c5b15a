// The operations of residual schemes that have several streams, or several sources. They follow the
// conventions of operations.h.
#pragma once

#include "runtime/host_device.h"
#include "runtime/tensor.h"

namespace deeppipe {

inline constexpr int kMaxStreams = 8;
inline constexpr int kSinkhornRounds = 20;
// It is added to the gates that read, and to the mix before its rounds.
inline constexpr float kGateFloor = 1e-6F;

// A row's gates for its n streams H_i. They come in up to three parts: n that read, n that write,
// and the n by n mix M. With r the inverse RMS of all the row's streams together, a gate's argument
// is its part's scale times r times its logit, plus its bias.
//
//   read = sigmoid + kGateFloor;  write = 2 sigmoid;  M = softmax of each row + kGateFloor
//
// M's columns are then divided by their sums. Each further round of Sinkhorn's does the same to its
// rows, and then to its columns.
struct StreamGates {
  int streams = 0;
  int parts = 0;
  Tensor logits;       // [rows, at least count()].
  Tensor scales;       // [1, parts].
  Tensor biases;       // [1, count()].
  Tensor inverse_rms;  // [rows, 1].
  Tensor values;       // [rows, count()].

  DEEPPIPE_HOST_DEVICE bool mixes() const { return parts > 2; }
  DEEPPIPE_HOST_DEVICE int count() const { return streams * (mixes() ? 2 + streams : parts); }
  // The place of M_ji, which takes stream j into stream i.
  DEEPPIPE_HOST_DEVICE int Mix(int j, int i) const { return (2 + j) * streams + i; }
};

// Writes the gates' `inverse_rms` and `values`, and out = the sum of read_i H_i. If the gates have
// no parts, it only writes the plain sum.
struct ReadStreamsArgs {
  StreamGates gates;
  Tensor streams;  // [rows, n * hidden].
  float epsilon = 0;
  Tensor out;  // [rows, hidden].
};

// H_i = (the sum of M_ji H_j, or else H_i) + write_i branch
struct WriteStreamsArgs {
  StreamGates gates;
  Tensor branch;  // Operand [rows, hidden].
  Tensor streams;
  Tensor operand;  // Optional: the new streams, with the bits that Convert gives.
};

struct WriteStreamsBackwardArgs {
  StreamGates gates;
  Tensor branch;
  Tensor kept;       // Operand: the streams before the write.
  Tensor d_streams;  // It is changed in place.
  Tensor d_branch;   // [rows, hidden].
  // [rows, count() + parts]. It receives the gradients of the gates that write and mix.
  Tensor d_gates;
};

// It leaves out the gradient that reaches the streams through the logits.
struct ReadStreamsBackwardArgs {
  StreamGates gates;
  Tensor kept;
  Tensor d_out;
  // As the other operation left it. It receives each row's terms of the biases' gradient, and then
  // those of the scales'.
  Tensor d_gates;
  Tensor d_logits;   // Operand, shaped as the logits. Its further columns become 0.
  Tensor d_streams;  // Added into.
};

// Tensors of one shape, a fixed number of elements apart.
struct Planes {
  Tensor first;
  int64_t stride = 0;

  Tensor operator[](int plane) const {
    return Tensor::Dense(Row(plane, 0), first.dtype, first.rows, first.cols);
  }
  DEEPPIPE_HOST_DEVICE float* Row(int plane, int64_t row) const {
    return reinterpret_cast<float*>(first.data) + (plane * stride + row * first.cols);
  }
};

// With r_j the inverse RMS of a row of source j, and s_j = r_j (query * gain) . v_j:
//   out = the sum of softmax(s)_j v_j
struct MixSourcesArgs {
  Planes sources;  // Each is [rows, hidden].
  int count = 0;
  Tensor query;  // [1, hidden].
  Tensor gain;   // [1, hidden].
  float epsilon = 0;
  Tensor scores;  // [rows, 2 * count + 1]: s, then r, then the logarithm of softmax's denominator.
  Tensor last;    // Operand, optional. It receives the last source.
  Tensor out;
};

struct MixSourcesBackwardArgs {
  MixSourcesArgs
      forward;  // If it has `last`, that stands in for the last source. `out` is not read.
  Tensor d_out;
  Planes d_sources;  // Added into.
  // Operands [rows, hidden]: each row's terms of those two gradients.
  Tensor d_query_rows;
  Tensor d_gain_rows;
};

}  // namespace deeppipe
