#include "launch/verdict/shape.h"

#include <fmt/format.h>

#include <algorithm>

namespace deeppipe::verdict {

Words Shape::Keys() const {
  Words keys = {fmt::format("model.encoder_layers={}", sequence_tokens > 0 ? 0 : layers),
                fmt::format("model.decoder_layers={}", layers),
                fmt::format("model.hidden={}", hidden),
                fmt::format("model.ffn={}", ffn),
                fmt::format("model.heads={}", heads),
                fmt::format("train.microbatch_tokens={}", tokens),
                fmt::format("train.microbatches={}", microbatches),
                fmt::format("train.steps={}", steps),
                "runtime.device=cuda",
                "train.precision=bf16"};
  if (vocabulary > 0) keys.push_back(fmt::format("model.vocab_size={}", vocabulary));
  if (sequence_tokens == 0) return keys;
  return Join(keys, {"model.block=llama", "model.dropout=0", "train.label_smoothing=0",
                     fmt::format("train.sequence_tokens={}", sequence_tokens)});
}

std::string Shape::Name() const {
  if (sequence_tokens > 0) {
    return fmt::format("{} Llama layers at {}/{}/{} on sequences of {}", layers, hidden, ffn, heads,
                       sequence_tokens);
  }
  return fmt::format("{0}+{0} at {1}/{2}/{3}", layers, hidden, ffn, heads);
}

Shape Shape::Tiny() const {
  return {
      layers, 8, 16, 1, 24, 24, microbatches, std::min(steps, 2), std::min(sequence_tokens, 12)};
}

}  // namespace deeppipe::verdict
