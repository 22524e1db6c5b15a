#include "model/spec.h"

#include <algorithm>
#include <cmath>

#include "proto/config.pb.h"

namespace deeppipe {

ModelSpec ModelSpec::From(const proto::Config& config) {
  const proto::ModelConfig& model = config.model();
  const Depth depth = {model.encoder_layers(), model.decoder_layers()};
  const auto chosen = [](int own, int set) { return own > 0 && set > 0 ? set : own; };
  const Depth norm_depth = {chosen(depth.encoder, model.norm_encoder_layers()),
                            chosen(depth.decoder, model.norm_decoder_layers())};
  const auto norm = [&](Stack stack) {
    return depth.of(stack) > 0 ? NormNamed(model.norm(), stack, norm_depth) : Norm{};
  };
  return {.depth = depth,
          .hidden = model.hidden(),
          .ffn = model.ffn(),
          .heads = model.heads(),
          .vocabulary = model.vocab_size(),
          .share_embeddings = model.share_embeddings(),
          .activation = model.activation() == "gelu" ? Activation::kGelu : Activation::kRelu,
          .encoder_norm = norm(Stack::kEncoder),
          .decoder_norm = norm(Stack::kDecoder),
          .dropout = model.dropout(),
          .attention_dropout = model.attention_dropout(),
          .label_smoothing = static_cast<float>(config.train().label_smoothing()),
          .depth_scaled_lr = config.optimizer().depth_scaled_lr(),
          .precision = config.train().precision() == "bf16" ? DType::kBf16 : DType::kF32,
          .capacity = config.train().microbatch_tokens()};
}

ByRole ModelSpec::RateScales(Stack stack) const {
  constexpr double kShallowLayers = 6;
  const double ratio = depth_scaled_lr ? std::min(1.0, kShallowLayers / depth.of(stack)) : 1;
  const ByRole powers = norm(stack).rate_powers;
  return {.stream = std::pow(ratio, powers.stream), .branch = std::pow(ratio, powers.branch)};
}

double TrainingFlops(const ModelSpec& spec, int source_tokens, int target_tokens) {
  const double hidden = spec.hidden;
  const double target = target_tokens;
  const double source = spec.depth.has_both() ? source_tokens : target;
  const auto attention = [&](double queries, double keys, double share_seen) {
    return 2 * hidden * (hidden * (queries + keys) + share_seen * queries * keys);
  };
  const double feed_forward = 2 * hidden * spec.ffn;
  const double encoder = attention(source, source, 1) + source * feed_forward;
  const double decoder = attention(target, target, 0.5) + target * feed_forward +
                         (spec.depth.has_both() ? attention(target, source, 1) : 0);
  const double products = spec.depth.encoder * encoder + spec.depth.decoder * decoder +
                          target * hidden * spec.vocabulary;
  return 3 * 2 * products;  // F, B and W each multiply and add.
}

}  // namespace deeppipe
