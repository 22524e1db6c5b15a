#include "model/spec/spec.h"

#include <algorithm>

#include "runtime/io/choice.h"

namespace deeppipe {

Range ModelSpec::Slice(int index) const {
  // Every slice of the weights then starts at an aligned address.
  constexpr int kMultiple = 128;
  const auto size = static_cast<int>(RoundUp(CeilDiv(vocabulary, slices()), kMultiple));
  return {index * size, std::min(size, vocabulary - index * size)};
}

std::string ModelSpec::PrecisionWord() const {
  return WordOf(precision == DType::kBf16 ? proto::TrainConfig::BF16 : proto::TrainConfig::FP32);
}

std::string ModelSpec::ShapeText() const {
  const std::string keys = head_group > 1 ? fmt::format(" with {} key head(s)", kv_heads()) : "";
  const std::string width = attended() != hidden ? fmt::format(" of {}", head_dim) : "";
  return fmt::format("{}/{}/{}{}{}", hidden, ffn, heads, width, keys);
}

}  // namespace deeppipe
