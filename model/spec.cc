#include "model/spec.h"

#include <algorithm>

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

}  // namespace

ModelSpec ModelSpec::From(const proto::Config& config, bool native_bf16) {
  const proto::ModelConfig& model = config.model();
  const Depth depth = {model.encoder_layers(), model.decoder_layers()};
  const auto chosen = [](int own, int set) { return own > 0 && set > 0 ? set : own; };
  const Depth norm_depth = {chosen(depth.encoder, model.norm_encoder_layers()),
                            chosen(depth.decoder, model.norm_decoder_layers())};
  const auto norm = ChoiceOf<proto::ModelConfig::Norm>(model.norm());
  const auto scheme = [&](Stack stack) {
    return depth.of(stack) > 0 ? SchemeOf(norm, stack, norm_depth) : ResidualScheme{};
  };
  return {.depth = depth,
          .hidden = model.hidden(),
          .ffn = model.ffn(),
          .heads = model.heads(),
          .vocabulary = model.vocab_size(),
          .share_embeddings = model.share_embeddings(),
          .activation = ChoiceOf<proto::ModelConfig::Activation>(model.activation()),
          .encoder_scheme = scheme(Stack::kEncoder),
          .decoder_scheme = scheme(Stack::kDecoder),
          .dropout = model.dropout(),
          .attention_dropout = model.attention_dropout(),
          .label_smoothing = static_cast<float>(config.train().label_smoothing()),
          .depth_scaled_lr = config.optimizer().depth_scaled_lr(),
          .precision = UsesBf16(config.train(), native_bf16) ? DType::kBf16 : DType::kF32,
          .capacity = config.train().microbatch_tokens()};
}

Range ModelSpec::Slice(int index) const {
  // Every slice of the weights then starts at an aligned address.
  constexpr int kMultiple = 128;
  const auto size = static_cast<int>(RoundUp(CeilDiv(vocabulary, slices()), kMultiple));
  return {index * size, std::min(size, vocabulary - index * size)};
}

std::string ModelSpec::PrecisionWord() const {
  return WordOf(precision == DType::kBf16 ? TrainConfig::BF16 : TrainConfig::FP32);
}

void CheckModel(const proto::ModelConfig& model) {
  if (model.encoder_layers() + model.decoder_layers() == 0) {
    throw UserError("model.encoder_layers and model.decoder_layers are both 0; raise one of them");
  }
  if (model.hidden() % model.heads() != 0) {
    int heads = model.heads();
    while (model.hidden() % heads != 0) --heads;
    throw UserError("model.heads={} does not divide model.hidden={}; use a divisor, such as {}",
                    model.heads(), model.hidden(), heads);
  }
  if (model.hidden() / model.heads() > kMaxHeadWidth) {
    throw UserError("model.hidden / model.heads is {}, over the limit of {}; raise model.heads",
                    model.hidden() / model.heads(), kMaxHeadWidth);
  }
}

}  // namespace deeppipe
