#include "model/choices.h"

#include <stdexcept>

#include "model/branch/feed_forward.h"
#include "model/branch/swiglu.h"
#include "model/residual/post_norm.h"
#include "model/residual/pre_norm.h"
#include "model/residual/rezero.h"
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

ResidualScheme SchemeOf(ModelConfig::Norm norm, Stack stack, Depth depth) {
  switch (norm) {
    case ModelConfig::DEEPNORM: return DeepNormScheme(stack, depth);
    case ModelConfig::POST_LN: return PostLnScheme();
    case ModelConfig::POST_LN_INIT: return PostLnInitScheme();
    case ModelConfig::PRE_LN: return PreLnScheme(depth.of(stack));
    case ModelConfig::REZERO: return ReZeroScheme();
  }
  throw std::logic_error("not a value of model.norm");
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
