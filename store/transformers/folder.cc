#include "store/transformers/folder.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "data/special_ids.h"
#include "data/vocabulary.h"
#include "model/config.h"
#include "model/description.h"
#include "model/pass/decoding.h"
#include "model/spec/positions.h"
#include "runtime/error.h"
#include "store/file_record.h"
#include "store/json_file.h"
#include "store/kept_files.h"
#include "store/transformers/families.h"
#include "store/transformers/given_tokenizer.h"
#include "store/transformers/model_card.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kGeneration = "generation_config.json";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr int kRecordVersion = 2;

constexpr unsigned char kLayersCode[] = {
#include "deepnet_layers.inc"
};
constexpr unsigned char kStreamsCode[] = {
#include "deepnet_streams.inc"
};
constexpr unsigned char kModelingCode[] = {
#include "modeling_deepnet.inc"
};

// In half precision, transformers also keeps the stream so. What each sublayer adds to it shrinks
// with their number, and must stay well above the stream's rounding error.
void RequireEnoughBits(const proto::ModelConfig& model, const ModelSpec& spec,
                       FloatFormat precision) {
  if (precision == FloatFormat::kF32) return;
  const bool bf16 = precision == FloatFormat::kBf16;
  const int most = TraitsOfNorm(model).bf16_sublayers * (bf16 ? 1 : 8);
  const int sublayers = 2 * spec.depth.total() + (spec.depth.has_both() ? spec.depth.decoder : 0);
  if (sublayers <= most) return;
  throw UserError(
      "{0} would round away much of what each of this model's {1} sublayers adds to the stream. "
      "Under {2} it suits up to {3}; leave --dtype={0} out",
      bf16 ? "bf16" : "fp16", sublayers, model.norm(), most);
}

Json GenerationConfig(const Target& target, const ModelSpec& spec, int longest) {
  Json json = {{"use_cache", true}};
  for (const char* key :
       {"pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"}) {
    json[key] = target.config[key];
  }
  json["max_length"] = longest;
  if (spec.depth.has_both()) json.update({{"num_beams", 5}, {"min_length", 2}});
  return json;
}

// The model may since have been trained to end its documents with other ids. Returns whether it
// has.
bool AddEnds(const std::vector<int32_t>& ends, Json& config) {
  Json& ids = config["eos_token_id"];
  bool added = false;
  for (const int32_t end : ends) {
    if (std::find(ids.begin(), ids.end(), end) != ids.end()) continue;
    if (!ids.is_array()) ids = ids.is_null() ? Json::array() : Json::array({ids});
    ids.insert(ids.begin(), end);
    added = true;
  }
  return added;
}

// An imported model leaves with its tokeniser, and with the special ids that go with that.
Texts RestoreKeptFiles(const proto::Manifest& manifest, Json& config) {
  Texts texts = KeptTexts(manifest, kExportedConfig);
  const Json original = ParseJson(texts[kExportedConfig], "the imported config.json");
  config.erase("decoder_start_token_id");
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    config.erase(key);
    if (original.contains(key)) config[key] = original[key];
  }
  const std::vector<int32_t> ends = EndsOf(manifest.corpus());
  if (const auto file = texts.find(kGeneration); file != texts.end()) {
    Json generation = ParseJson(file->second, "the imported generation_config.json");
    if (!AddEnds(ends, generation)) return texts;
    file->second = generation.dump(2) + "\n";
  }
  const Family* family = FamilyOf(original);
  if (!config.contains("eos_token_id") && family != nullptr && family->eos)
    config["eos_token_id"] = *family->eos;
  if (!ends.empty()) AddEnds(ends, config);
  return texts;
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
  ModelSpec spec = SpecOf(stored.manifest().config());
  spec.window_slices = 1;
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
  const ModelSpec spec = SpecOf(manifest.config());
  RequireEnoughBits(manifest.config().model(), spec, options.precision);
  // A language model is of use without a tokeniser, since it may have been trained on another's
  // ids.
  std::optional<Tokenizer> tokenizer;
  if (!manifest.spm_model().empty() || spec.depth.encoder > 0) tokenizer.emplace(manifest);
  const proto::CorpusInfo& corpus = manifest.corpus();
  const int usual_tokens = UsualTranslationTokens(corpus.longest_side());
  const int most_tokens = corpus.has_window() ? corpus.window() : std::max(1024, usual_tokens);
  Target target = TargetFor(manifest, tokenizer ? tokenizer->pad_id() : corpus.eos_id(),
                            most_tokens, options.own_class);
  target.config["dtype"] = kTorchNames.at(static_cast<size_t>(options.precision));

  const std::map<std::string, Shard> shards = Shards(target.tensors, options);
  Texts texts;
  if (!manifest.kept_files().empty()) {
    texts = RestoreKeptFiles(manifest, target.config);
  } else if (spec.depth.decoder > 0) {
    if (EndsOf(corpus).size() > 1) AddEnds(EndsOf(corpus), target.config);
    const int longest = std::min(most_tokens, std::max(256, usual_tokens));
    texts[kGeneration] = GenerationConfig(target, spec, longest).dump(2) + "\n";
  }
  if (!options.tokenizer.empty()) AddGivenTokenizer(options.tokenizer, manifest, texts);
  if (tokenizer) {
    texts["tokenizer.json"] = tokenizer->TokenizerJson();
    texts["tokenizer_config.json"] = tokenizer->ConfigJson(most_tokens);
  }
  texts["README.md"] = ModelCard(stored, target, tokenizer, texts);
  texts[kExportedConfig] = target.config.dump(2) + "\n";
  if (shards.size() > 1) texts[kIndex] = IndexOf(shards, options.precision);
  if (!target.stock) {
    texts["deepnet_layers.py"].assign(std::begin(kLayersCode), std::end(kLayersCode));
    texts["deepnet_streams.py"].assign(std::begin(kStreamsCode), std::end(kStreamsCode));
    texts["modeling_deepnet.py"].assign(std::begin(kModelingCode), std::end(kModelingCode));
  }

  FileNames names = {kRecord};
  for (const auto& [name, text] : texts) names.insert(name);
  out.RequireFree(names, earlier);
  for (const auto& [name, shard] : shards) {
    WriteShard(out.Draft() / name, shard, options.precision, stored);
  }
  for (const auto& [name, text] : texts) WriteFile(out.Draft() / name, text);
  WriteRecord(out, kRecord, {{"format_version", kRecordVersion}});
}

}  // namespace deeppipe::transformers
