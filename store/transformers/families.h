// The classes of transformers that compute the Llama block under Pre-LN, and how they differ.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace deeppipe::transformers {

struct Family {
  std::string_view type;
  std::string_view class_name;
  bool qkv_bias = false;
  bool qk_norm = false;
  bool slides = false;  // Whether it reads `sliding_window`.
  // The rest are what its config has if config.json does not say.
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
  int positions = 0;
  std::optional<int> eos;
  bool slides_unasked = false;
};

inline constexpr int kUsualSlidingWindow = 4096;
inline constexpr int kUsualEos = 2;

// Of two that compute a model, the earlier is chosen.
inline constexpr Family kFamilies[] = {
    {.type = "llama", .class_name = "LlamaForCausalLM", .positions = 2048, .eos = kUsualEos},
    {.type = "mistral",
     .class_name = "MistralForCausalLM",
     .slides = true,
     .kv_heads = 8,
     .positions = 131072,
     .eos = kUsualEos,
     .slides_unasked = true},
    {.type = "qwen2",
     .class_name = "Qwen2ForCausalLM",
     .qkv_bias = true,
     .slides = true,
     .kv_heads = 32,
     .positions = 32768},
    {.type = "qwen3",
     .class_name = "Qwen3ForCausalLM",
     .qk_norm = true,
     .slides = true,
     .kv_heads = 32,
     .head_dim = 128,
     .positions = 32768}};

// The family that a config.json names, or null.
template <typename Json>
const Family* FamilyOf(const Json& config) {
  const Json type = config.value("model_type", Json());
  const auto* found = std::ranges::find_if(
      kFamilies, [&](const Family& family) { return type == std::string(family.type); });
  return found == std::end(kFamilies) ? nullptr : found;
}

}  // namespace deeppipe::transformers
