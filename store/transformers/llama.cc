#include "store/transformers/llama.h"

#include <algorithm>
#include <utility>

#include "model/config.h"
#include "runtime/io/text_proto.h"
#include "store/export_format.h"
#include "store/json_file.h"
#include "store/kept_files.h"
#include "store/transformers/text_settings.h"

namespace deeppipe::transformers {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::pair<std::string_view, std::string_view> kRenamings[] = {
    {"decoder.output_projection", "lm_head"},
    {"decoder.layer_norm", "model.norm"},
    {"decoder.", "model."},
    {".self_attn_layer_norm", ".input_layernorm"},
    {".final_layer_norm", ".post_attention_layernorm"},
    {".out_proj", ".o_proj"},
    {".ffn.", ".mlp."}};

class ConfigReader {
 public:
  explicit ConfigReader(const fs::path& path) : origin_(path), json_(ReadJson(path)) {}

  // A key that is null counts as missing.
  Json Get(const std::string& pointer, const Json& otherwise = {}) const {
    const Json::json_pointer place("/" + pointer);
    return json_.contains(place) && !json_[place].is_null() ? json_[place] : otherwise;
  }

  // For a key that is derived from others if it is null, and is the family's own if it is missing.
  Json Usual(const char* key, std::optional<int> own, int derived) const {
    return json_.contains(key) ? derived : own.value_or(derived);
  }

  // The key may also be missing.
  void Require(const std::string& key, const Json& ours) const {
    if (Get(key, ours) == ours) return;
    throw UserError("{}: {} is {:.100}, which deeppipe lacks; it imports a model whose {} is {}",
                    origin_, key, Get(key).dump(), key, ours.dump());
  }

  // Sets one of our keys from one of theirs, under that key's own rules.
  void Take(const std::string& key, const char* ours, const Json& otherwise,
            proto::Config& config) const {
    const Json value = Get(key, otherwise);
    if (value.is_null())
      throw UserError("{} lacks the key \"{}\"; copy the model again", origin_, key);
    try {
      ApplyOverride(fmt::format("model.{}={}", ours, value.dump()), config);
    } catch (const UserError& error) {
      throw UserError("{}: {} cannot be imported: {}", origin_, key, error.what());
    }
  }

  const Json& json() const { return json_; }
  const std::string& origin() const { return origin_; }

 private:
  std::string origin_;
  Json json_;
};

void RefuseWhatWeLack(const ConfigReader& reader, const Family& family) {
  reader.Require("architectures", Json::array({family.class_name}));
  reader.Require("hidden_act", "silu");
  if (!family.qkv_bias) reader.Require("attention_bias", false);
  if (!family.slides) reader.Require("sliding_window", Json());
  for (const char* key : {"mlp_bias", "rope_interleaved"}) reader.Require(key, false);
  reader.Require("is_causal", true);
  reader.Require("transformers_weights", kExportedWeights);
  for (const char* key : {"quantization_config", "dual_chunk_attention_config",
                          "attention_chunk_size", "auto_map/AutoModelForCausalLM"}) {
    reader.Require(key, Json());
  }
  if (!reader.Get("per_layer_config").empty()) reader.Require("per_layer_config", Json());
  for (size_t layer = 0; layer < reader.Get("layer_types").size(); ++layer) {
    const std::string key = fmt::format("layer_types/{}", layer);
    if (!family.slides || reader.Get(key) != "sliding_attention")
      reader.Require(key, "full_attention");
  }
  reader.Require("partial_rotary_factor", 1);
  for (const std::string section : {"rope_scaling", "rope_parameters"}) {
    reader.Require(section + "/full_attention", Json());
    reader.Require(section + "/partial_rotary_factor", 1);
  }
}

void TakeRotary(const ConfigReader& reader, const Family& family, proto::Config& config) {
  // `rope_scaling` is the older name of `rope_parameters`, and wins over it.
  const std::string rope = reader.Get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  reader.Take(rope + "/rope_theta", "rope_theta", reader.Get("rope_theta", 10000), config);
  const std::string kind =
      rope + (reader.Get(rope + "/rope_type").is_null() ? "/type" : "/rope_type");
  if (reader.Get(kind, "default") == "default") return;
  reader.Require(kind, "llama3");
  reader.Take(rope + "/factor", "rope_factor", {}, config);
  reader.Take(rope + "/low_freq_factor", "rope_low_freq_factor", {}, config);
  reader.Take(rope + "/high_freq_factor", "rope_high_freq_factor", {}, config);
  const std::string original = "original_max_position_embeddings";
  reader.Take(reader.Get(original).is_null() ? rope + "/" + original : original,
              "rope_original_window", reader.Get("max_position_embeddings", family.positions),
              config);
}

proto::Config ModelOf(const ConfigReader& reader, const Family& family) {
  proto::Config config;
  proto::ModelConfig& model = *config.mutable_model();
  model.set_block("llama");
  model.set_norm("pre_ln");
  model.set_encoder_layers(0);
  model.set_dropout(0);
  reader.Take("num_hidden_layers", "decoder_layers", {}, config);
  reader.Take("hidden_size", "hidden", {}, config);
  reader.Take("intermediate_size", "ffn", {}, config);
  reader.Take("num_attention_heads", "heads", {}, config);
  reader.Take("num_key_value_heads", "kv_heads",
              reader.Usual("num_key_value_heads", family.kv_heads, model.heads()), config);
  reader.Take("vocab_size", "vocab_size", {}, config);
  reader.Take("rms_norm_eps", "norm_eps", 1e-6, config);
  TakeRotary(reader, family, config);
  reader.Take("tie_word_embeddings", "share_embeddings", false, config);
  reader.Take("attention_dropout", "attention_dropout", 0, config);
  reader.Take("head_dim", "head_dim",
              reader.Usual("head_dim", family.head_dim, model.hidden() / model.heads()), config);
  if (model.head_dim() * model.heads() == model.hidden()) model.clear_head_dim();
  model.set_qk_norm(family.qk_norm);
  model.set_qkv_bias(family.qkv_bias);
  try {
    CheckModel(model);
  } catch (const UserError& error) {
    throw UserError("{}: {}", reader.origin(), error.what());
  }
  return config;
}

// The config.json that the model was imported with, or an empty object.
Json OriginalConfig(const proto::Manifest& manifest) {
  const auto file =
      std::ranges::find(manifest.kept_files(), kExportedConfig, &proto::KeptFile::name);
  if (file == manifest.kept_files().end()) return Json::object();
  return ParseJson(file->contents(), "the imported config.json");
}

// A model that has grown slides in all its layers or in none, which is the same within its window.
void AddSlidingKeys(const proto::Manifest& manifest, Json& config) {
  const Json original = OriginalConfig(manifest);
  const proto::CorpusInfo& corpus = manifest.corpus();
  if (original.value("num_hidden_layers", Json()) != config["num_hidden_layers"]) {
    config.update(
        {{"sliding_window", corpus.has_sliding_window() ? Json(corpus.sliding_window()) : Json()}});
    if (corpus.has_sliding_window())
      config.update({{"use_sliding_window", true}, {"max_window_layers", 0}});
    return;
  }
  for (const char* key :
       {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"}) {
    if (original.contains(key)) config[key] = original[key];
  }
}

// transformers would read these, and deeppipe could not give them back.
void RefuseOtherParts(const fs::path& folder) {
  using Part = std::pair<const char*, const char*>;
  for (const auto& [name, cure] :
       {Part("adapter_config.json", "merge the adapter into the model, and save that"),
        {"additional_chat_templates", "move them away to import the default template alone"}}) {
    if (std::error_code absent; !fs::exists(folder / name, absent)) continue;
    throw UserError("{} cannot be imported; {}", (folder / name).string(), cure);
  }
}

}  // namespace

std::string LlamaName(std::string name) {
  for (const auto& [ours, theirs] : kRenamings) {
    if (const size_t at = name.find(ours); at != std::string::npos)
      name.replace(at, ours.size(), theirs);
  }
  return name;
}

const Family* FamilyFor(const proto::Manifest& manifest) {
  if (const Family* own = FamilyOf(OriginalConfig(manifest))) return own;
  const proto::ModelConfig& model = manifest.config().model();
  for (const Family& family : kFamilies) {
    // Llama's config insists on this, whatever `head_dim` is.
    if (!family.slides && model.hidden() % model.heads() != 0) continue;
    if (family.qkv_bias == model.qkv_bias() && family.qk_norm == model.qk_norm()) return &family;
  }
  return nullptr;
}

// Version 5 of transformers reads `rope_parameters`, and other programs the two older keys.
Json LlamaConfig(const proto::Manifest& manifest, const Family& family) {
  const proto::ModelConfig& model = manifest.config().model();
  Json config = {
      {"model_type", family.type},
      {"num_hidden_layers", model.decoder_layers()},
      {"hidden_size", model.hidden()},
      {"intermediate_size", model.ffn()},
      {"num_attention_heads", model.heads()},
      {"num_key_value_heads", model.has_kv_heads() ? model.kv_heads() : model.heads()},
      {"head_dim", HeadDim(model)},
      {"hidden_act", "silu"},
      {"rms_norm_eps", model.norm_eps()},
      {"rope_theta", model.rope_theta()},
      {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", model.rope_theta()}}}};
  if (!family.qkv_bias) config["attention_bias"] = false;
  if (family.slides) AddSlidingKeys(manifest, config);
  if (model.rope_factor() == 1) return config;
  const Json rope = {{"rope_type", "llama3"},
                     {"rope_theta", model.rope_theta()},
                     {"factor", model.rope_factor()},
                     {"low_freq_factor", model.rope_low_freq_factor()},
                     {"high_freq_factor", model.rope_high_freq_factor()},
                     {"original_max_position_embeddings", model.rope_original_window()}};
  config.update({{"rope_parameters", rope}, {"rope_scaling", rope}});
  return config;
}

bool IsTransformersFolder(const fs::path& folder) {
  const Json json = ReadJson(folder / kExportedConfig);
  return json.contains("model_type") && !json.contains("format_version");
}

proto::Manifest ReadLlamaFolder(const fs::path& folder) {
  const ConfigReader reader(folder / kExportedConfig);
  const Family* family = FamilyOf(reader.json());
  if (family == nullptr) {
    std::string types;
    for (const Family& known : kFamilies)
      types += fmt::format("{}{}", types.empty() ? "" : ", ", known.type);
    throw UserError("{}: model_type is {:.100}, which deeppipe lacks; it imports {}",
                    reader.origin(), reader.Get("model_type").dump(), types);
  }
  RefuseWhatWeLack(reader, *family);
  RefuseOtherParts(folder);
  proto::Manifest manifest;
  *manifest.mutable_config() = ModelOf(reader, *family);
  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  corpus.set_vocab_size(manifest.config().model().vocab_size());
  corpus.set_parallel(false);
  corpus.set_documents(true);
  ReadKeptFiles(folder, kExportedConfig, manifest);
  try {
    corpus.set_eos_id(ReadTextSettings(manifest));
  } catch (const UserError& error) {
    throw UserError("{}: {}", folder.string(), error.what());
  }
  corpus.set_unk_id(corpus.eos_id());
  return manifest;
}

}  // namespace deeppipe::transformers
