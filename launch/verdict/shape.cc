#include "launch/verdict/shape.h"

#include <fmt/format.h>

#include <algorithm>

namespace deeppipe::verdict {

Words Shape::Keys() const {
  return {fmt::format("model.encoder_layers={}", layers),
          fmt::format("model.decoder_layers={}", layers),
          fmt::format("model.hidden={}", hidden),
          fmt::format("model.ffn={}", ffn),
          fmt::format("model.heads={}", heads),
          fmt::format("model.vocab_size={}", vocabulary),
          fmt::format("train.microbatch_tokens={}", tokens),
          fmt::format("train.microbatches={}", microbatches),
          fmt::format("train.steps={}", steps),
          "runtime.device=cuda",
          "train.precision=bf16"};
}

std::string Shape::Name() const {
  return fmt::format("{0}+{0} at {1}/{2}/{3}", layers, hidden, ffn, heads);
}

Shape Shape::Tiny() const { return {layers, 8, 16, 1, 24, 24, microbatches, std::min(steps, 2)}; }

}  // namespace deeppipe::verdict
