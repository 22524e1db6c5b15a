#include "store/transformers/llama.h"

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

  // The key may also be missing.
  void Require(const std::string& key, const Json& ours) const {
    if (Get(key, ours) == ours) return;
    throw UserError(
        "{}: {} is {:.100}, which deeppipe lacks; it imports a Llama model whose {} is {}", origin_,
        key, Get(key).dump(), key, ours.dump());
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

  const std::string& origin() const { return origin_; }

 private:
  std::string origin_;
  Json json_;
};

void RefuseWhatWeLack(const ConfigReader& reader) {
  reader.Require("model_type", "llama");
  reader.Require("architectures", Json::array({"LlamaForCausalLM"}));
  reader.Require("hidden_act", "silu");
  for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved"})
    reader.Require(key, false);
  reader.Require("is_causal", true);
  reader.Require("transformers_weights", kExportedWeights);
  for (const char* key : {"quantization_config", "sliding_window", "attention_chunk_size",
                          "auto_map/AutoModelForCausalLM"}) {
    reader.Require(key, Json());
  }
  if (!reader.Get("per_layer_config").empty()) reader.Require("per_layer_config", Json());
  for (size_t layer = 0; layer < reader.Get("layer_types").size(); ++layer) {
    reader.Require(fmt::format("layer_types/{}", layer), "full_attention");
  }
  reader.Require("partial_rotary_factor", 1);
  for (const std::string section : {"rope_scaling", "rope_parameters"}) {
    reader.Require(section + "/rope_type", "default");
    reader.Require(section + "/type", "default");
    reader.Require(section + "/full_attention", Json());
    reader.Require(section + "/partial_rotary_factor", 1);
  }
}

// The defaults are those of transformers' LlamaConfig.
proto::Config ModelOf(const ConfigReader& reader) {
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
  reader.Take("num_key_value_heads", "kv_heads", model.heads(), config);
  reader.Take("vocab_size", "vocab_size", {}, config);
  reader.Take("rms_norm_eps", "norm_eps", 1e-6, config);
  // `rope_scaling` is the older name of `rope_parameters`, and wins over it.
  const std::string rope = reader.Get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  reader.Take(rope + "/rope_theta", "rope_theta", reader.Get("rope_theta", 10000), config);
  reader.Take("tie_word_embeddings", "share_embeddings", false, config);
  reader.Take("attention_dropout", "attention_dropout", 0, config);
  reader.Require("head_dim", model.hidden() / model.heads());
  try {
    CheckModel(model);
  } catch (const UserError& error) {
    throw UserError("{}: {}", reader.origin(), error.what());
  }
  return config;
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

// Version 5 of transformers reads `rope_parameters`, and other programs `rope_theta`.
Json LlamaConfig(const proto::ModelConfig& model) {
  return {{"model_type", model.qk_norm() ? "qwen3" : "llama"},
          {"num_hidden_layers", model.decoder_layers()},
          {"hidden_size", model.hidden()},
          {"intermediate_size", model.ffn()},
          {"num_attention_heads", model.heads()},
          {"num_key_value_heads", model.has_kv_heads() ? model.kv_heads() : model.heads()},
          {"head_dim", model.hidden() / model.heads()},
          {"hidden_act", "silu"},
          {"attention_bias", false},
          {"rms_norm_eps", model.norm_eps()},
          {"rope_theta", model.rope_theta()},
          {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", model.rope_theta()}}}};
}

bool IsTransformersFolder(const fs::path& folder) {
  const Json json = ReadJson(folder / kExportedConfig);
  return json.contains("model_type") && !json.contains("format_version");
}

proto::Manifest ReadLlamaFolder(const fs::path& folder) {
  const ConfigReader reader(folder / kExportedConfig);
  RefuseWhatWeLack(reader);
  RefuseOtherParts(folder);
  proto::Manifest manifest;
  *manifest.mutable_config() = ModelOf(reader);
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
