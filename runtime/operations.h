// The arguments of each operation of a back end, and what it computes.
//
// Pointers and tensors name the back end's memory. "Operand" tensors all have the run's precision,
// fp32 or bf16; the others are fp32 unless marked. Arithmetic is fp32, and bf16 results are rounded
// to nearest even. Tensors are dense, except where a comment allows a stride. Whatever differs
// between two micro-batches or steps is read from memory, because a CUDA graph freezes arguments.
//
// The gradient of a bias is the sum of the rows of its output's gradient, which the operation that
// writes those rows adds up in passing. It may add them before or after it rounds them.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/host_device.h"
#include "runtime/tensor.h"

namespace deeppipe {

inline constexpr float kLayerNormEpsilon = 1e-5F;
inline constexpr int kMaxHeadWidth = 256;

// Marks a padding row among tokens, and a row without a loss among targets.
inline constexpr int32_t kNoToken = -1;

// The scalars of one micro-batch.
struct BatchHeader {
  uint32_t dropout_key[2];  // From the seed and the step.
  uint32_t microbatch;  // Its number in the step, over all replicas. Slices have their window's.
  int32_t sequences;
  float loss_scale;  // 1 / the step's target tokens.
  // These two are 0 unless the micro-batch is a slice of a window.
  int32_t first_row;  // In the window. Dropout counts rows from the window's start.
  int32_t continues;  // Whether its last sequence goes on in the next slice.
};

// The rows of one sequence.
struct RowSpan {
  int32_t first;
  int32_t length;
};

// A side's rows are divided into small windows, and a table says where each one's sequences begin.
// That lets a GPU's kernel find its tiles of a sequence without a search.
inline constexpr int kWindowRows = 16;
constexpr int WindowsIn(int rows) { return static_cast<int>(CeilDiv(rows, kWindowRows)); }
// On the host. For each window, writes the number of spans that end before it starts.
void IndexWindows(std::span<const RowSpan> spans, int rows, int32_t* windows);

// Zeroes an element with probability threshold / 65536 and scales the rest; see dropout.h.
struct Dropout {
  const BatchHeader* batch = nullptr;
  uint32_t site = 0;       // Differs for every use of dropout in the whole model.
  uint32_t threshold = 0;  // Below 65536. With 0, dropout is off and `batch` is not read.
  float scale = 1;         // 65536 / (65536 - threshold).
  // Optional, and only for AddNorm: MaskBytes for each row, in which a back end may keep the mask.
  // AddNormBackward may then read it there, and not draw it again.
  uint8_t* kept_mask = nullptr;

  static constexpr int64_t MaskBytes(int cols) { return RoundUp(cols, 64) / 8; }

  static Dropout WithRate(double rate, const BatchHeader* batch, uint32_t site);
};

enum class Activation : uint8_t { kNone, kRelu, kGelu };

// y = activation(x weight^T + bias)
struct LinearArgs {
  Tensor x;       // Operand [rows, in].
  Tensor weight;  // Operand [out, in].
  Tensor bias;    // Operand [1, out], optional.
  Activation activation = Activation::kNone;
  Tensor y;               // Operand [rows, out]. With no bias and no activation it may be fp32.
  Tensor pre_activation;  // Operand [rows, out], with GELU only, which is applied to it as stored.
};

// dx = (dy weight) * activation'(kept), or dx += dy weight
struct LinearBackwardInputArgs {
  Tensor dy;      // Operand [rows, out].
  Tensor weight;  // Operand [out, in].
  // The activation that produced this layer's input. It is never combined with `accumulate`.
  Activation activation = Activation::kNone;
  Tensor kept;              // Operand [rows, in]: ReLU's output, or GELU's input.
  Tensor dx;                // [rows, in]: an operand, or fp32 when there is no activation.
  bool accumulate = false;  // Needs an fp32 `dx`.
  Tensor d_bias;            // [1, in], optional with an activation. The rows of `dx` are added in.
};

// d_weight += dy^T x
struct LinearBackwardWeightArgs {
  Tensor x;         // Operand [rows, in].
  Tensor dy;        // Operand [rows, out].
  Tensor d_weight;  // [out, in].
};

// out = dropout(softmax(q k^T / sqrt(head width))) v, for each sequence and head.
//
// Query spans are in order and leave no gap from row 0; the rows after them are padding, where
// `out` and `log_sum` become 0. No span is empty. Dropout's row is query row * heads + head, and
// its column is the key's place in its sequence.
//
// `k` and `v` may have fewer heads than `q`. Each of theirs then serves a group of neighbouring
// query heads.
//
// In a slice, `k` and `v` have the rows of the whole window. Each span of keys then ends where its
// queries do, `first_row` rows further on, and the first span may begin in an earlier slice.
struct AttentionArgs {
  const BatchHeader* batch = nullptr;  // Gives the number of spans.
  const RowSpan* queries = nullptr;
  const RowSpan* keys = nullptr;  // In the forward pass alone, these may overlap or leave gaps.
  const int32_t* query_windows = nullptr;  // From IndexWindows.
  const int32_t* key_windows = nullptr;    // The backward pass alone reads these.
  int heads = 1;
  // Query i sees keys up to i + (keys - queries) of its sequence, as a key-value cache needs.
  bool causal = false;
  // A hint that sequences have hundreds of rows. With it, the backward pass needs `keys` to be
  // `queries`, or to be those of a slice.
  bool long_sequences = false;
  bool sliced = false;
  Dropout dropout;
  Tensor q;        // Operand [query rows, hidden], any stride.
  Tensor k;        // Operand [key rows, the keys' heads * head width], any stride.
  Tensor v;        // Operand, of the same shape, any stride.
  Tensor out;      // Operand [query rows, hidden].
  Tensor log_sum;  // [query rows, heads]: the logarithm of each softmax's denominator.

  int head_width() const { return q.cols / heads; }
  // The query heads that share a head of keys.
  int group() const { return q.cols / k.cols; }
};

// Writes the three gradients whole, with 0 in padding rows.
struct AttentionBackwardArgs {
  AttentionArgs forward;  // As the forward pass left it.
  Tensor d_out;           // Operand.
  Tensor dq;              // Operand, any stride.
  Tensor dk;              // Operand, any stride.
  Tensor dv;              // Operand, any stride.
  Tensor spare;           // Shaped as `log_sum`, and given with `long_sequences`, to work in.
  // Each is [1, hidden], optional, and never given with groups of heads. The rows of the three
  // gradients are added into them.
  Tensor dq_bias;
  Tensor dk_bias;
  Tensor dv_bias;
  // Given in a slice, with any stride, and with a row for each of the window's before its last
  // slice. They carry the gradients of keys and values back to the slice that those belong to. If
  // the last sequence `continues`, its gradients start from these sums, and all others start from
  // 0. They end in `dk` and `dv`, which have the slice's own rows, or else here.
  Tensor dk_sums;
  Tensor dv_sums;
};

// Lays out the keys and values that a slice sees, at their rows of the window.
struct JoinKeysArgs {
  const BatchHeader* batch = nullptr;
  const RowSpan* keys = nullptr;  // As attention has them. No row before the first span is written.
  int slice_rows = 0;
  Tensor own;   // Operand, any stride: the slice's keys and values, side by side.
  Tensor kept;  // Operand, optional, any stride. It receives `own`, unless it is `own`.
  // With `kept`, an address for each of the window's slices. What an earlier slice has kept lies as
  // far from `kept` as its address lies from this slice's. Without `kept`, `joined` has those rows.
  const intptr_t* slots = nullptr;
  Tensor joined;  // Operand [the window's rows, as wide as `own`].
};

// Turns each head of each row by the angles of the row's position. With x and y the elements i of
// a head's two halves, they become x cos_i - y sin_i and y cos_i + x sin_i.
struct RotateArgs {
  const int32_t* positions = nullptr;
  // [positions, head width]: the cosines, and then the sines. Without it, the rows are only copied.
  Tensor table;
  bool inverse = false;  // Turn the other way, which is the backward pass.
  Tensor from;           // [rows, heads * head width], an operand or fp32, any stride.
  Tensor to;             // Likewise. It may be `from`.
};

// out = silu(gate) * up, where `projected` has `gate` in its left half and `up` in its right.
struct SwiGluArgs {
  Tensor projected;  // Operand [rows, 2 * width].
  Tensor out;        // Operand [rows, width].
  // With these two it is also the backward pass. Both are operands, and `d_out` may be `out`.
  Tensor d_out;
  Tensor d_projected;
};

// result = LayerNorm(alpha * residual + gate * dropout(branch))
// Without `branch` the sum has one term, and without `gain` there is no LayerNorm. With `gain` but
// no `bias` the norm is RMSNorm, which subtracts no mean.
//
// In both passes, a sum and a norm give the same bits in one call as in two, if alpha is 1. So a
// model may fuse them wherever no stage ends between them.
struct AddNormArgs {
  Tensor residual;  // [rows, hidden].
  float alpha = 1;
  Tensor branch;  // Operand, optional.
  Dropout dropout;
  Tensor gate;     // [1, 1], optional.
  Tensor gain;     // [1, hidden], optional.
  Tensor bias;     // [1, hidden], optional with `gain`.
  Tensor sum;      // The sum before the norm, optional. It may be `residual`.
  Tensor out;      // The result, optional. It may be `residual`.
  Tensor operand;  // The result as an operand, optional: the bits that Convert(out) gives. It may
                   // be `branch`.
  Tensor normalized;         // Operand, given with `gain`: the result before gain and bias.
  Tensor inverse_deviation;  // [rows, 1], given with `gain`.
  float epsilon = kLayerNormEpsilon;
};

// With d the gradient of the sum: d_residual = alpha * d; d_branch = gate * dropout(d).
struct AddNormBackwardArgs {
  Tensor d_out;  // [rows, hidden].
  Tensor
      d_sum;  // Optional with `gain`: the gradient of the forward pass's `sum`, which d includes.
  float alpha = 1;
  Dropout dropout;
  Tensor gate;    // Optional, and never combined with `gain`.
  Tensor branch;  // Given with `gate`.
  Tensor gain;    // Optional.
  Tensor normalized;
  Tensor inverse_deviation;
  Tensor d_residual;     // Optional. It may be `d_out` or `d_sum`.
  Tensor d_branch;       // Operand, optional.
  Tensor d_gate;         // Added into; given with `gate`.
  Tensor d_gain;         // Added into; given with `gain`.
  Tensor d_bias;         // Added into; given with `gain`, unless the norm is RMSNorm.
  Tensor d_branch_bias;  // [1, hidden], optional. The rows of `d_branch` are added into it.
};

// out = normalized * gain + bias, which gives a norm's result again from what it kept.
struct ApplyGainArgs {
  Tensor normalized;  // Operand [rows, hidden].
  Tensor gain;        // [1, hidden].
  Tensor bias;        // [1, hidden], optional.
  Tensor out;         // Operand [rows, hidden].
};

// out = dropout(scale * table[token] + position_table[position]), and 0 in padding rows.
struct EmbedArgs {
  const int32_t* tokens = nullptr;  // One per row of `out`.
  const int32_t* positions = nullptr;
  Tensor table;           // Operand [vocabulary, hidden].
  Tensor position_table;  // [positions, hidden], optional.
  float scale = 1;
  Dropout dropout;
  Tensor out;  // [rows, hidden].
};

// d_table[token] += scale * dropout(d_out), taking a token's rows in ascending order.
struct EmbedBackwardArgs {
  const int32_t* tokens = nullptr;
  // The rows of `d_out` sorted by token and then by row, padding rows last.
  const int32_t* rows_by_token = nullptr;
  float scale = 1;
  Dropout dropout;
  Tensor d_out;    // [rows, hidden].
  Tensor d_table;  // [vocabulary, hidden].
};

// What a row's loss needs to know of its logits. It takes up a row of four floats in a tensor.
struct LogitSums {
  float largest;
  float exponentials;  // The sum of exp(logit - largest).
  float logits;        // Their plain sum.
  float target;        // The target's logit.
};
inline constexpr int kLogitSumsWidth = sizeof(LogitSums) / sizeof(float);

// Takes the logits of one slice of the vocabulary into each row's sums, which the slice that starts
// at token 0 begins afresh. A row whose target is kNoToken is left alone.
struct ExponentiateArgs {
  const int32_t* targets = nullptr;
  int32_t first_token = 0;
  Tensor logits;        // [rows, the slice's tokens], any stride.
  Tensor sums;          // [rows, kLogitSumsWidth], optional.
  Tensor exponentials;  // Operand, optional, any stride: exp(logit - shift). It may be `logits`.
  Tensor shifts;        // [rows, 1], given with `exponentials`: the slice's largest logit.
};

// loss = (1 - smoothing) * -log p[target] + smoothing * mean(-log p), with p = softmax(logits).
// A row whose target is kNoToken gets zero losses and a zero gradient.
struct CrossEntropyArgs {
  const BatchHeader* batch = nullptr;
  const int32_t* targets = nullptr;
  float smoothing = 0;
  int32_t vocabulary = 0;
  Tensor sums;    // [rows, kLogitSumsWidth], over the whole vocabulary.
  Tensor losses;  // [rows, 2], optional: the loss, then -log p[target].
  // Operand, optional. It holds one slice's exponentials, and they are replaced by the gradient of
  // loss_scale * loss. It may have columns past the vocabulary's end, which become 0.
  Tensor d_logits;
  Tensor shifts;  // Given with `d_logits`, as is that slice's first token.
  int32_t first_token = 0;
};

// The likeliest next tokens of each row. Column 0 is `first_token`, and the others are the best of
// the rest, in falling order; of two equal logits, the lower token's comes first.
struct TopTokensArgs {
  Tensor logits;  // [rows, tokens], any stride.
  int32_t first_token = 0;
  Tensor tokens;     // int32 [rows, count], any stride, with count at most the logits' columns.
  Tensor log_probs;  // [rows, count], any stride.
  Tensor log_sum;    // [rows, 1], any stride: the logarithm of the softmax's denominator.
};

struct RowMove {
  int32_t from;
  int32_t to;
  int32_t rows;
};

// Copies runs of rows. No row is written twice, or both read and written.
struct CopyRowsArgs {
  const RowMove* moves = nullptr;
  int count = 0;
  Tensor from;  // Operand, any stride.
  Tensor to;    // Operand, as wide as `from`. It may be `from`.
};

// A run of elements of one parameter tensor, within flat buffers.
struct Segment {
  int64_t first;
  int32_t size;        // At most kMaxSegmentSize.
  float lr_scale;      // Multiplies the learning rate.
  bool decays = true;  // If not, its weight decay is 0.
  bool exact = false;  // Whether the model reads it in fp32 under any precision.
  // Its second moments lie this many elements before `first`, since Muon's matrices have none.
  int64_t second_gap = 0;
};
inline constexpr int kMaxSegmentSize = 1 << 16;

// sums[i] = the sum of squares of segment i. It depends on that segment's values alone.
struct SumSquaresArgs {
  const Segment* segments = nullptr;
  int count = 0;
  const float* values = nullptr;
  double* sums = nullptr;
};

// The scalars of one optimizer step t.
struct AdamScalars {
  float lr;
  float gradient_scale;  // From clipping.
  float correction1;     // 1 / (1 - beta1^t).
  float correction2;     // 1 / (1 - beta2^t).
  int32_t skip;          // If not 0, only the gradients are cleared.
};

// With g = gradient_scale * gradient and rate = lr * lr_scale:
//   m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2
//   w = (1 - rate weight_decay) w - rate correction1 m / (sqrt(correction2 v) + epsilon)
// The same pass clears the gradients.
struct AdamWArgs {
  const Segment* segments = nullptr;
  int count = 0;
  const AdamScalars* scalars = nullptr;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;
  float weight_decay = 0;
  float* weights = nullptr;
  float* gradients = nullptr;
  float* first_moments = nullptr;
  float* second_moments = nullptr;
  // Optional: receives the new weights, rounded. An exact segment starts at the same place as any
  // other would, and is written in fp32.
  void* bf16_weights = nullptr;
};

// Adds up the replicas' gradients from the first to the last, and leaves the sum in `own`.
struct AddInOrderArgs {
  float* own = nullptr;
  int own_place = 0;  // Among the replicas.
  int replicas = 0;
  const float* others = nullptr;  // In their order, each `stride` after the one before.
  int64_t stride = 0;
  int64_t count = 0;

  DEEPPIPE_HOST_DEVICE const float* Of(int place) const {
    return place == own_place ? own : others + (place - (place > own_place ? 1 : 0)) * stride;
  }
};

}  // namespace deeppipe
