#include "store/transformers/text_settings.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "store/json_file.h"
#include "store/transformers/families.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::json;

constexpr int kUsualBos = 1;

std::optional<Json> Kept(const proto::Manifest& manifest, const std::string& name) {
  const auto file = std::ranges::find(manifest.kept_files(), name, &proto::KeptFile::name);
  if (file == manifest.kept_files().end()) return std::nullopt;
  Json json = Json::parse(AsStrictJson(file->contents()), nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) throw UserError("{} is not a JSON object in UTF-8; copy it again", name);
  return json;
}

// `value` is null, one id or a list of them.
std::vector<int32_t> IdsIn(const Json& value, std::string_view what, int vocab_size) {
  std::vector<int32_t> ids;
  for (const Json& id : value) {
    if (value.is_object() || !id.is_number_integer() || id < 0 || id >= vocab_size) {
      throw UserError("{} must have ids below vocab_size, which is {}; correct it", what,
                      vocab_size);
    }
    ids.push_back(id);
  }
  return ids;
}

// The special tokens that a post-processor of tokenizer.json puts before a text.
void AddOpeners(const Json& processor, Json& ids) {
  const std::string type = processor.is_object() ? processor.at("type") : "";
  if (type == "BertProcessing" || type == "RobertaProcessing")
    ids.push_back(processor.at("cls").at(1));
  if (type != "TemplateProcessing") return;
  for (const Json& part : processor.at("single")) {
    if (!part.contains("SpecialToken")) break;
    const std::string name = part.at("SpecialToken").at("id");
    for (const Json& id : processor.at("special_tokens").at(name).at("ids")) ids.push_back(id);
  }
}

// `add_bos_token` counts only if there is no tokenizer.json.
Json Openers(const proto::Manifest& manifest, const Json& config) {
  Json ids = Json::array();
  if (const std::optional<Json> tokenizer = Kept(manifest, "tokenizer.json")) {
    const Json processor = tokenizer->value("post_processor", Json::object());
    if (!processor.contains("processors") && !processor.empty()) AddOpeners(processor, ids);
    if (!processor.contains("processors")) return ids;
    for (const Json& step : processor.at("processors")) AddOpeners(step, ids);
    return ids;
  }
  const std::optional<Json> settings = Kept(manifest, "tokenizer_config.json");
  if (settings && settings->value("add_bos_token", Json()) == true) {
    return config.value("bos_token_id", Json(kUsualBos));
  }
  return ids;
}

std::optional<int32_t> StartOfText(const proto::Manifest& manifest, const Json& config) {
  std::vector<int32_t> ids;
  try {
    ids = IdsIn(Openers(manifest, config), "the tokeniser's start of text",
                manifest.corpus().vocab_size());
  } catch (const Json::exception& error) {
    throw UserError("the post_processor of tokenizer.json cannot be read ({}); copy it again",
                    error.what());
  }
  if (ids.size() > 1) {
    throw UserError("tokenizer.json puts {} tokens before each text, and deeppipe can put only one",
                    ids.size());
  }
  return ids.empty() ? std::nullopt : std::optional(ids.front());
}

int32_t LengthIn(const Json& config, const char* key, int otherwise) {
  const Json length = config.value(key, Json(otherwise));
  if (length.is_number_integer() && length >= 2 && length <= INT32_MAX) return length;
  throw UserError("{} of config.json must be a whole number above 1", key);
}

// Qwen's slides only in the layers that `layer_types` names, or else in the upper ones.
bool Slides(const Json& config, const Family& family) {
  constexpr int kUsualFullLayers = 28;
  if (!family.slides || config.value("sliding_window", Json(0)).is_null()) return false;
  if (family.slides_unasked) return true;
  if (config.value("use_sliding_window", Json()) != true) return false;
  const Json types = config.value("layer_types", Json());
  if (!types.is_null()) return std::count(types.begin(), types.end(), "sliding_attention") > 0;
  return config.value("max_window_layers", Json(kUsualFullLayers)) <
         config.value("num_hidden_layers", Json());
}

}  // namespace

int32_t ReadTextSettings(proto::Manifest& manifest) {
  const Json config = Kept(manifest, "config.json").value_or(Json::object());
  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  const Family& family = FamilyOf(config) != nullptr ? *FamilyOf(config) : kFamilies[0];
  corpus.set_window(std::max(LengthIn(config, "max_position_embeddings", family.positions),
                             corpus.longest_side()));
  if (Slides(config, family))
    corpus.set_sliding_window(LengthIn(config, "sliding_window", kUsualSlidingWindow));
  if (const std::optional<int32_t> bos = StartOfText(manifest, config)) corpus.set_bos_id(*bos);

  const std::vector<int32_t> named =
      IdsIn(config.value("eos_token_id", family.eos ? Json(*family.eos) : Json()),
            "eos_token_id of config.json", corpus.vocab_size());
  std::vector<int32_t> ends = named;
  // Generation stops at this file's ids alone, even if it has none.
  if (const std::optional<Json> generation = Kept(manifest, "generation_config.json")) {
    ends = IdsIn(generation->value("eos_token_id", Json()),
                 "eos_token_id of generation_config.json", corpus.vocab_size());
  }
  corpus.mutable_ends()->mutable_ids()->Assign(ends.begin(), ends.end());
  return !named.empty() ? named.front() : !ends.empty() ? ends.front() : kUsualEos;
}

}  // namespace deeppipe::transformers
