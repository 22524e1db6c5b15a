#include "model/config.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "model/choices.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/operations.h"

namespace deeppipe {
namespace {

using proto::TrainConfig;

bool UsesBf16(const TrainConfig& train, bool native_bf16) {
  switch (ChoiceOf<TrainConfig::Precision>(train.precision())) {
    case TrainConfig::FP32:
      return false;
    case TrainConfig::BF16:
      return true;
    case TrainConfig::AUTO:
      break;
  }
  return native_bf16;
}

// A Llama language model that does not say, such as an imported one, will be given documents.
bool ExpectsLongSequences(const proto::Config& config, const BlockTraits& block) {
  if (config.train().has_sequence_tokens())
    return config.train().sequence_tokens() >= kLongSequenceTokens;
  return block.rotary && config.model().encoder_layers() == 0;
}

int KeyHeads(const proto::ModelConfig& model) {
  return model.has_kv_heads() ? model.kv_heads() : model.heads();
}

void CheckBlockKeys(const proto::ModelConfig& model) {
  const proto::ModelConfig& usual = proto::ModelConfig::default_instance();
  const BlockTraits block = TraitsOf(model);
  if (block.gated && model.activation() != usual.activation()) {
    throw UserError("model.block={} always uses SwiGLU; leave model.activation out", model.block());
  }
  if (block.rotary && HeadDim(model) % 2 != 0) {
    throw UserError("{} is {}, but rotary positions need it even; change it",
                    model.has_head_dim() ? "model.head_dim" : "model.hidden / model.heads",
                    HeadDim(model));
  }
  if (model.rope_high_freq_factor() <= model.rope_low_freq_factor()) {
    throw UserError(
        "model.rope_high_freq_factor must be above model.rope_low_freq_factor; raise it");
  }
  for (const auto& [key, changed] : {std::pair("kv_heads", KeyHeads(model) != model.heads()),
                                     {"rope_theta", model.rope_theta() != usual.rope_theta()},
                                     {"norm_eps", model.norm_eps() != usual.norm_eps()},
                                     {"qk_norm", model.qk_norm()},
                                     {"qkv_bias", model.qkv_bias()},
                                     {"rope_factor", model.rope_factor() != usual.rope_factor()}}) {
    if (!changed || block.rotary) continue;
    throw UserError("model.{} is a key of the Llama block; set model.block=llama, or leave it out",
                    key);
  }
  if (model.heads() % KeyHeads(model) != 0) {
    throw UserError("model.kv_heads={} does not divide model.heads={}; use a divisor, such as {}",
                    model.kv_heads(), model.heads(), std::gcd(model.heads(), model.kv_heads()));
  }
}

void CheckSchemeKeys(const proto::ModelConfig& model) {
  const proto::ModelConfig& usual = proto::ModelConfig::default_instance();
  const Stack stack = model.decoder_layers() > 0 ? Stack::kDecoder : Stack::kEncoder;
  for (const auto& [key, changed] :
       {std::pair("streams", model.streams() != usual.streams()),
        {"residual_blocks", model.residual_blocks() != usual.residual_blocks()}}) {
    if (!changed || SchemeOf(model, stack).key == key) continue;
    throw UserError("model.{} has no effect under model.norm={}; leave it out", key, model.norm());
  }
}

}  // namespace

ModelSpec SpecOf(const proto::Config& config, bool native_bf16) {
  const proto::ModelConfig& model = config.model();
  const Depth depth = {model.encoder_layers(), model.decoder_layers()};
  const BlockTraits block = TraitsOf(model);
  const proto::OptimizerConfig& optimizer = config.optimizer();
  return {.depth = depth,
          .hidden = model.hidden(),
          .ffn = model.ffn(),
          .heads = model.heads(),
          .vocabulary = model.vocab_size(),
          .share_embeddings = model.share_embeddings(),
          .neutral_start =
              ChoiceOf<proto::ModelConfig::Start>(model.start()) == proto::ModelConfig::NEUTRAL,
          .activation = ChoiceOf<proto::ModelConfig::Activation>(model.activation()),
          .encoder_scheme = SchemeOf(model, Stack::kEncoder),
          .decoder_scheme = SchemeOf(model, Stack::kDecoder),
          .block = block,
          .head_group = std::max(1, model.heads() / KeyHeads(model)),
          .head_dim = HeadDim(model),
          .qk_norm = model.qk_norm(),
          .qkv_bias = model.qkv_bias(),
          .rope_theta = model.rope_theta(),
          .rope_stretch = {model.rope_factor(), 1.0 * model.rope_original_window(),
                           model.rope_low_freq_factor(), model.rope_high_freq_factor()},
          .norm_eps = static_cast<float>(model.norm_eps()),
          .dropout = model.dropout(),
          .attention_dropout = model.attention_dropout(),
          .label_smoothing = static_cast<float>(config.train().label_smoothing()),
          .depth_scaled_lr = optimizer.depth_scaled_lr(),
          .decay_vectors = optimizer.has_decay_vectors() ? optimizer.decay_vectors() : block.biases,
          .muon = ChoiceOf<proto::OptimizerConfig::Kind>(optimizer.kind()) ==
                  proto::OptimizerConfig::MUON,
          .precision = UsesBf16(config.train(), native_bf16) ? DType::kBf16 : DType::kF32,
          .capacity = config.train().microbatch_tokens(),
          .long_sequences = ExpectsLongSequences(config, block),
          .window_slices = WindowSlices(config.train())};
}

int WindowSlices(const proto::TrainConfig& train) {
  if (!train.has_microbatch_tokens()) return 1;
  return std::max(1, train.sequence_tokens() / train.microbatch_tokens());
}

int HeadDim(const proto::ModelConfig& model) {
  return model.has_head_dim() ? model.head_dim() : model.hidden() / model.heads();
}

void CheckModel(const proto::ModelConfig& model) {
  if (model.encoder_layers() + model.decoder_layers() == 0) {
    throw UserError("model.encoder_layers and model.decoder_layers are both 0; raise one of them");
  }
  if (!model.has_head_dim() && model.hidden() % model.heads() != 0) {
    int heads = model.heads();
    while (model.hidden() % heads != 0) --heads;
    throw UserError("model.heads={} does not divide model.hidden={}; use a divisor, such as {}",
                    model.heads(), model.hidden(), heads);
  }
  if (HeadDim(model) > kMaxHeadWidth) {
    throw UserError("model.hidden / model.heads is {}, over the limit of {}; raise model.heads",
                    model.hidden() / model.heads(), kMaxHeadWidth);
  }
  CheckBlockKeys(model);
  CheckSchemeKeys(model);
}

}  // namespace deeppipe
