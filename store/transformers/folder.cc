#include "store/transformers/folder.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "data/vocabulary.h"
#include "model/decoding.h"
#include "model/description.h"
#include "model/input/positions.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "store/json_file.h"
#include "store/transformers/model_card.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::ordered_json;

// It lists what we wrote. transformers does not copy it when it saves the model elsewhere.
constexpr const char* kRecord = "deeppipe_export.json";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr int kRecordVersion = 1;
constexpr int64_t kMostTextBytes = 256 << 20;

constexpr unsigned char kLayersCode[] = {
#include "deepnet_layers.inc"
};
constexpr unsigned char kModelingCode[] = {
#include "modeling_deepnet.inc"
};

uint32_t ChecksumOf(std::string_view text) { return Crc32(std::as_bytes(std::span(text))); }

// In half precision, transformers also keeps the stream so. The sublayers share the work, so each
// one's part shrinks with their number, and must stay well above the stream's rounding error.
void RequireEnoughBits(const ModelSpec& spec, FloatFormat precision) {
  if (precision == FloatFormat::kF32) return;
  const bool bf16 = precision == FloatFormat::kBf16;
  const int most = bf16 ? 64 : 512;
  const int sublayers = 2 * spec.depth.total() + (spec.depth.has_both() ? spec.depth.decoder : 0);
  if (sublayers <= most) return;
  throw UserError(
      "{0} would round away much of what each of this model's {1} sublayers adds to the stream. It "
      "suits up to {2}; leave --dtype={0} out",
      bf16 ? "bf16" : "fp16", sublayers, most);
}

Json GenerationConfig(const Target& target, const ModelSpec& spec, int longest_learnt) {
  Json json = {{"use_cache", target.stock}};
  for (const char* key :
       {"pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"}) {
    json[key] = target.config[key];
  }
  json["max_length"] = std::max(256, UsualTranslationTokens(longest_learnt));
  if (spec.depth.has_both()) json.update({{"num_beams", 5}, {"min_length", 2}});
  return json;
}

// The model may since have been trained to end its documents with another id. Returns whether it
// has.
bool AddEndOfSentence(int32_t eos, Json& config) {
  Json& ids = config["eos_token_id"];
  if (ids.is_null() || std::find(ids.begin(), ids.end(), eos) != ids.end()) return false;
  if (!ids.is_array()) ids = Json::array({ids});
  ids.insert(ids.begin(), eos);
  return true;
}

// An imported model leaves with its tokeniser, and with the special ids that go with that.
void RestoreKeptFiles(const proto::Manifest& manifest, Json& config,
                      std::map<std::string, std::string>& texts) {
  for (const proto::KeptFile& file : manifest.kept_files()) {
    if (file.name() != kExportedConfig) {
      texts[std::filesystem::path(file.name()).filename()] = file.contents();
      continue;
    }
    const Json original = ParseJson(file.contents(), "the imported config.json");
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      config[key] = original.value(key, Json());
    }
    const char* const length = "max_position_embeddings";
    config[length] =
        std::max(original.value(length, Json()), Json(manifest.corpus().longest_side()));
    if (config[length] == 0) config.erase(length);
    config["decoder_start_token_id"] = nullptr;
  }
  if (manifest.kept_files().empty()) return;
  AddEndOfSentence(manifest.corpus().eos_id(), config);
  std::string& text = texts["generation_config.json"];
  Json generation = ParseJson(text, "the imported generation_config.json");
  if (AddEndOfSentence(manifest.corpus().eos_id(), generation)) text = generation.dump(2) + "\n";
}

using Shard = std::span<const TargetTensor>;

std::map<std::string, Shard> Shards(Shard rest, const FolderOptions& options) {
  std::vector<Shard> shards;
  while (!rest.empty()) {
    size_t count = 0;
    for (int64_t bytes = 0; count < rest.size(); ++count) {
      bytes += rest[count].exported.size() * SizeOf(options.precision);
      if (count > 0 && bytes > options.shard_bytes) break;
    }
    shards.push_back(rest.first(count));
    rest = rest.subspan(count);
  }
  if (shards.size() == 1) return {{kExportedWeights, shards.front()}};
  std::map<std::string, Shard> named;
  for (size_t i = 0; i < shards.size(); ++i) {
    named[fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size())] = shards[i];
  }
  return named;
}

std::string IndexOf(const std::map<std::string, Shard>& shards, FloatFormat precision) {
  nlohmann::json index;
  int64_t bytes = 0;
  for (const auto& [file, shard] : shards) {
    for (const TargetTensor& tensor : shard) {
      index["weight_map"][tensor.exported.name] = file;
      bytes += tensor.exported.size() * SizeOf(precision);
    }
  }
  index["metadata"]["total_size"] = bytes;
  return index.dump(2) + "\n";
}

// The first two rows of the positions are never read.
std::vector<float> ValuesOf(const TargetTensor& tensor, StoredRun& stored) {
  std::vector<float> values(tensor.exported.size());
  if (tensor.stored) {
    stored.ReadWeights(*tensor.stored, values);
    for (float& value : values) value = static_cast<float>(value * tensor.factor);
    return values;
  }
  ModelSpec spec = ModelSpec::From(stored.manifest().config());
  spec.capacity = static_cast<int>(tensor.exported.shape[0]) - 2;
  std::ranges::copy_backward(PositionTable(spec), values.end());
  return values;
}

void WriteShard(const std::filesystem::path& path, Shard shard, FloatFormat precision,
                StoredRun& stored) {
  std::vector<NamedShape> shapes;
  for (const TargetTensor& tensor : shard) shapes.push_back(tensor.exported);
  SafetensorsWriter writer(path, shapes, {}, precision);
  for (const TargetTensor& tensor : shard) {
    const std::vector<float> values = ValuesOf(tensor, stored);
    writer.Append(std::as_bytes(std::span(values)));
  }
  writer.Commit();
}

}  // namespace

void WriteFolder(StoredRun& stored, const FolderOptions& options, const OutputFolder& out,
                 const FileNames& earlier) {
  constexpr std::array kTorchNames = {"float32", "bfloat16", "float16"};
  const proto::Manifest& manifest = stored.manifest();
  const ModelSpec spec = ModelSpec::From(manifest.config());
  RequireEnoughBits(spec, options.precision);
  // A language model is of use without a tokeniser, since it may have been trained on another's
  // ids.
  std::optional<Tokenizer> tokenizer;
  if (!manifest.spm_model().empty() || spec.depth.encoder > 0) tokenizer.emplace(manifest);
  const int longest = manifest.corpus().longest_side();
  const int most_tokens = std::max(1024, UsualTranslationTokens(longest));
  Target target = TargetFor(manifest, tokenizer ? tokenizer->pad_id() : manifest.corpus().eos_id(),
                            most_tokens);
  target.config["dtype"] = kTorchNames.at(static_cast<size_t>(options.precision));

  const std::map<std::string, Shard> shards = Shards(target.tensors, options);
  std::map<std::string, std::string> texts = {{"README.md", ModelCard(stored, target, tokenizer)}};
  if (tokenizer) {
    texts["tokenizer.json"] = tokenizer->TokenizerJson();
    texts["tokenizer_config.json"] = tokenizer->ConfigJson(most_tokens);
  }
  if (spec.depth.decoder > 0) {
    texts["generation_config.json"] = GenerationConfig(target, spec, longest).dump(2) + "\n";
  }
  RestoreKeptFiles(manifest, target.config, texts);
  texts[kExportedConfig] = target.config.dump(2) + "\n";
  if (shards.size() > 1) texts[kIndex] = IndexOf(shards, options.precision);
  if (!target.stock) {
    texts["deepnet_layers.py"].assign(std::begin(kLayersCode), std::end(kLayersCode));
    texts["modeling_deepnet.py"].assign(std::begin(kModelingCode), std::end(kModelingCode));
  }

  // Another model's weights must not come to stand beside these.
  FileNames names = {kRecord, kIndex, kExportedWeights};
  Json record = {{"format_version", kRecordVersion}};
  for (const auto& [name, text] : texts)
    record["crc32"][*names.insert(name).first] = ChecksumOf(text);
  for (const auto& [name, shard] : shards) record["weights"].push_back(*names.insert(name).first);
  out.RequireFree(names, earlier);
  for (const auto& [name, shard] : shards) {
    WriteShard(out.Draft() / name, shard, options.precision, stored);
  }
  for (const auto& [name, text] : texts) WriteFile(out.Draft() / name, text);
  WriteFile(out.Draft() / kRecord, record.dump(2) + "\n");
}

// transformers rewrites config.json whenever it saves weights.
FileNames FilesOfFolder(const std::filesystem::path& folder) {
  const FileNames present = FilesMatching(folder, ".*");
  if (!present.contains(kRecord)) return {};
  FileNames files = {kRecord};
  try {
    const auto record = nlohmann::json::parse(ReadFile(folder / kRecord, 1 << 20));
    for (const auto& [name, checksum] : record.at("crc32").items()) {
      if (present.contains(name) &&
          checksum == ChecksumOf(ReadFile(folder / name, kMostTextBytes))) {
        files.insert(name);
      }
    }
    for (const std::string& name : record.at("weights").get<FileNames>()) {
      if (present.contains(name) && files.contains(kExportedConfig)) files.insert(name);
    }
  } catch (const nlohmann::json::exception&) {
    return {};
  }
  return files;
}

}  // namespace deeppipe::transformers
