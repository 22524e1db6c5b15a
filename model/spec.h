// Everything that fixes what the model computes, and the shapes that it computes on.
#pragma once

#include <string_view>

#include "model/norm.h"
#include "runtime/backend.h"

namespace deeppipe {

namespace proto {
class Config;
}

struct ModelSpec {
  Depth depth;
  int hidden = 0;
  int ffn = 0;
  int heads = 0;
  int vocabulary = 0;
  bool share_embeddings = true;
  Activation activation = Activation::kRelu;
  Norm encoder_norm;
  Norm decoder_norm;

  double dropout = 0;
  double attention_dropout = 0;
  float label_smoothing = 0;
  bool depth_scaled_lr = true;

  DType precision = DType::kF32;  // Of operands.
  int capacity = 0;               // Rows of a micro-batch, on each side.

  // `train.precision=auto` is taken as fp32: resolve it first.
  static ModelSpec From(const proto::Config& config);

  const Norm& norm(Stack stack) const {
    return stack == Stack::kEncoder ? encoder_norm : decoder_norm;
  }
  // What the learning rate is multiplied by in that stack's layers.
  ByRole RateScales(Stack stack) const;
  // The stack that feeds the vocabulary head.
  Stack last_stack() const { return depth.decoder > 0 ? Stack::kDecoder : Stack::kEncoder; }
  // A pipeline cuts between units: every layer, and then the vocabulary head.
  int units() const { return depth.total() + 1; }
  Extents extents() const { return {precision, capacity, hidden, ffn, heads, vocabulary}; }
};

// The multiplications and additions of training on one pair, with no padding or recomputation.
double TrainingFlops(const ModelSpec& spec, int source_tokens, int target_tokens);

// "encoder" or "decoder", as parameter names begin.
constexpr std::string_view NameOf(Stack stack) {
  return stack == Stack::kEncoder ? "encoder" : "decoder";
}

}  // namespace deeppipe
