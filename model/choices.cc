#include "model/choices.h"

#include <stdexcept>

#include "model/branch/feed_forward.h"
#include "model/branch/swiglu.h"
#include "model/residual/attention_residual.h"
#include "model/residual/hyper_connection.h"
#include "model/residual/keel.h"
#include "model/residual/post_norm.h"
#include "model/residual/pre_norm.h"
#include "model/residual/rezero.h"
#include "model/residual/sandwich.h"
#include "runtime/io/choice.h"

namespace deeppipe {

using proto::ModelConfig;

// clang-format off
BlockTraits TraitsOf(const ModelConfig& model) {
  switch (ChoiceOf<ModelConfig::Block>(model.block())) {
    case ModelConfig::DEEPNET: return {};
    case ModelConfig::LLAMA:
      return {.biases = false, .rotary = true, .gated = true, .scales_embeddings = false};
  }
  throw std::logic_error("not a value of model.block");
}

namespace {

ResidualScheme MakeScheme(ModelConfig::Norm norm, const SchemeSettings& settings) {
  switch (norm) {
    case ModelConfig::DEEPNORM: return DeepNormScheme(settings.stack, settings.depth);
    case ModelConfig::POST_LN: return PostLnScheme();
    case ModelConfig::POST_LN_INIT: return PostLnInitScheme();
    case ModelConfig::PRE_LN: return PreLnScheme(settings.layers());
    case ModelConfig::REZERO: return ReZeroScheme();
    case ModelConfig::SANDWICH: return SandwichScheme();
    case ModelConfig::KEEL: return KeelScheme(settings);
    case ModelConfig::IHC: return HyperConnectionScheme</*kMixes=*/false>(settings);
    case ModelConfig::MHC: return HyperConnectionScheme</*kMixes=*/true>(settings);
    case ModelConfig::ATTN_RES: return AttentionResidualScheme(settings);
  }
  throw std::logic_error("not a value of model.norm");
}

}  // namespace

ResidualScheme SchemeOf(const ModelConfig& model, Stack stack) {
  const Depth depth = {model.encoder_layers(), model.decoder_layers()};
  if (depth.of(stack) == 0) return {};
  const auto chosen = [](int own, int set) { return own > 0 && set > 0 ? set : own; };
  const SchemeSettings settings = {
      .stack = stack,
      .depth = {chosen(depth.encoder, model.norm_encoder_layers()),
                chosen(depth.decoder, model.norm_decoder_layers())},
      .layer_sublayers = depth.SublayersInLayerOf(stack),
      .sublayers = depth.SublayersInLayerOf(stack) * depth.of(stack),
      .streams = model.streams(),
      .residual_blocks = model.residual_blocks()};
  ResidualScheme scheme = MakeScheme(ChoiceOf<ModelConfig::Norm>(model.norm()), settings);
  scheme.settings = settings;
  return scheme;
}

std::unique_ptr<Branch> MakeFeedForward(const SublayerPlace& place) {
  if (place.spec.block.gated) return std::make_unique<SwiGlu>(place);
  switch (place.spec.activation) {
    case ModelConfig::RELU: return std::make_unique<FeedForward>(place, Activation::kRelu);
    case ModelConfig::GELU: return std::make_unique<FeedForward>(place, Activation::kGelu);
  }
  throw std::logic_error("not a value of model.activation");
}
// clang-format on

}  // namespace deeppipe
