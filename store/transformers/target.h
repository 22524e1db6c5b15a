// Chooses the class of transformers that computes a model, and says what its files must hold.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "store/export_format.h"

namespace deeppipe::transformers {

struct TargetTensor {
  NamedShape exported;
  std::optional<TensorInfo> stored;  // Without one, it is the table of positions.
  double factor = 1;                 // Multiplies the stored values.
};

struct Target {
  std::string class_name;
  std::string auto_class;
  bool stock = true;  // If not, the folder needs our own code.
  nlohmann::ordered_json config;
  std::vector<TargetTensor> tensors;
};

// What transformers can do with a value of `model.norm`.
struct NormTraits {
  // The stock classes that compute it. With kNone, tools/deepnet/ must.
  enum class Stock : uint8_t { kPostLn, kPreLn, kNone } stock;
  int bf16_sublayers;  // The most whose work a stream in bf16 keeps.
};
NormTraits TraitsOfNorm(const proto::ModelConfig& model);

// A stock class counts positions from the padding's id, and has a table of `most_tokens` of them.
// With `own_class`, ours is chosen even where a stock one would do.
Target TargetFor(const proto::Manifest& manifest, int32_t pad_id, int most_tokens, bool own_class);

}  // namespace deeppipe::transformers
