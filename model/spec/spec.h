// Everything that fixes what a model computes. It is read once from the config, and choices such as
// "deepnorm" become enums.
#pragma once

#include "model/spec/scheme.h"
#include "model/spec/stack.h"
#include "proto/config.pb.h"
#include "runtime/arena.h"
#include "runtime/operations.h"

namespace deeppipe {

// From this length on, attention's kernels for long sequences are the faster.
inline constexpr int kLongSequenceTokens = 128;

// What a value of `model.block` stands for. The defaults are DeepNet's.
struct BlockTraits {
  bool biases = true;  // Without them, every norm is RMSNorm.
  bool rotary = false;
  bool gated = false;  // Whether the feed-forward branch is SwiGLU.
  bool scales_embeddings = true;
};

// Llama 3.1's stretch of the rotary wavelengths. The config's `rope` keys explain it.
struct RopeStretch {
  double factor = 1;
  double original_window = 0;
  double low_turns = 0;
  double high_turns = 0;
};

struct ModelSpec {
  Depth depth;
  int hidden = 0;
  int ffn = 0;
  int heads = 0;
  int vocabulary = 0;
  bool share_embeddings = true;
  bool neutral_start = true;
  proto::ModelConfig::Activation activation = proto::ModelConfig::RELU;
  ResidualScheme encoder_scheme;
  ResidualScheme decoder_scheme;
  BlockTraits block;
  int head_group = 1;  // The query heads that share a head of keys and values.
  int head_dim = heads > 0 ? hidden / heads : 0;
  bool qk_norm = false;
  bool qkv_bias = false;
  double rope_theta = 0;
  RopeStretch rope_stretch;
  float norm_eps = kLayerNormEpsilon;

  double dropout = 0;
  double attention_dropout = 0;
  float label_smoothing = 0;
  bool depth_scaled_lr = true;
  bool decay_vectors = true;
  bool muon = false;
  Range skipped_layers;  // Those that evaluation passes over, counted through both stacks.

  DType precision = DType::kF32;  // Of operands.
  int capacity = 0;               // Rows of a micro-batch, on each side.
  bool long_sequences = false;    // Whether they are expected to have hundreds of tokens.
  int window_slices = 1;          // The micro-batches that a window is cut into.

  bool sliced() const { return window_slices > 1; }
  // No sequence is longer than this.
  int window_rows() const { return capacity * window_slices; }

  // The width of attention's queries.
  int attended() const { return heads * head_dim; }
  int kv_heads() const { return heads / head_group; }
  const ResidualScheme& scheme(Stack stack) const {
    return stack == Stack::kEncoder ? encoder_scheme : decoder_scheme;
  }
  // The elements from one plane of a wide stream to the next, which is aligned.
  int64_t plane_stride() const {
    return RoundUp(int64_t{capacity} * hidden, kAlignment / kFloatBytes);
  }
  int64_t PlaneBytes(int planes) const { return planes * plane_stride() * kFloatBytes; }
  // The stack that feeds the vocabulary head.
  Stack last_stack() const { return depth.decoder > 0 ? Stack::kDecoder : Stack::kEncoder; }
  Stack first_stack() const { return depth.encoder > 0 ? Stack::kEncoder : Stack::kDecoder; }

  // The head works on slices of the vocabulary. Nothing but the vocabulary's size decides them, so
  // its sums have one order on any layout.
  static constexpr int kMaxSliceTokens = 8192;
  int slices() const { return static_cast<int>(CeilDiv(vocabulary, kMaxSliceTokens)); }
  // The tokens of one slice. No slice is larger than the first.
  Range Slice(int index) const;
  // The columns of a slice's logits. The last slice is padded with tokens whose weights stay 0,
  // because cuBLASLt's fast kernels need rows of whole 16-byte pieces.
  static int PaddedTokens(Range slice) { return static_cast<int>(RoundUp(slice.count, 8)); }
  int WidestSlice() const { return PaddedTokens(Slice(0)); }

  // A pipeline cuts between units. They are the first stack's embedding, each layer, and each
  // slice.
  Range layer_units() const { return {1, depth.total()}; }
  Range slice_units() const { return {layer_units().end(), slices()}; }
  int units() const { return slice_units().end(); }
  // The precision as `train.precision` would give it.
  std::string PrecisionWord() const;
  // As "512/2048/8", and with the heads of keys if there are fewer of those.
  std::string ShapeText() const;
};

}  // namespace deeppipe
