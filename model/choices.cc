#include "model/choices.h"

#include <stdexcept>

#include "model/branch/feed_forward.h"
#include "model/residual/post_norm.h"
#include "model/residual/pre_norm.h"
#include "model/residual/rezero.h"

namespace deeppipe {

using proto::ModelConfig;

// clang-format off
ResidualScheme SchemeOf(ModelConfig::Norm norm, Stack stack, Depth depth) {
  switch (norm) {
    case ModelConfig::DEEPNORM: return DeepNormScheme(stack, depth);
    case ModelConfig::POST_LN: return PostLnScheme();
    case ModelConfig::POST_LN_INIT: return PostLnInitScheme();
    case ModelConfig::PRE_LN: return PreLnScheme();
    case ModelConfig::REZERO: return ReZeroScheme();
  }
  throw std::logic_error("not a value of model.norm");
}

std::unique_ptr<Branch> MakeFeedForward(const SublayerPlace& place) {
  switch (place.spec.activation) {
    case ModelConfig::RELU: return std::make_unique<FeedForward>(place, Activation::kRelu);
    case ModelConfig::GELU: return std::make_unique<FeedForward>(place, Activation::kGelu);
  }
  throw std::logic_error("not a value of model.activation");
}
// clang-format on

}  // namespace deeppipe
