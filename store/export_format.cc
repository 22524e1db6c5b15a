#include "store/export_format.h"

#include <glog/logging.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "model/section.h"
#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;
using Json = nlohmann::ordered_json;

constexpr int kExportVersion = 1;
constexpr int64_t kMaxConfigBytes = 1 << 20;

// config.json is flat: the model's keys, the corpus's, and a few for other readers.
Json ToJson(const pb::Message& message) {
  pb::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string text;
  CHECK(pb::util::MessageToJsonString(message, &text, options).ok());
  return Json::parse(text);
}

void FromJson(const Json& json, const std::string& origin, pb::Message& message) {
  pb::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const auto status = pb::util::JsonStringToMessage(json.dump(), &message, options);
  if (!status.ok()) throw UserError("{}: {}", origin, std::string(status.message()));
}

void CheckIds(const proto::CorpusInfo& corpus, const std::string& origin) {
  std::vector<int32_t> ids = {corpus.eos_id(), corpus.unk_id()};
  for (const auto& language : corpus.target_languages()) ids.push_back(language.tag_id());
  for (const int32_t id : ids) {
    if (id >= 0 && id < corpus.vocab_size()) continue;
    throw UserError("{}: the id {} is outside the vocabulary of {}", origin, id,
                    corpus.vocab_size());
  }
}

void CheckAlpha(const Json& json, const char* key, double alpha, const std::string& origin) {
  const Json given = json.value(key, Json());
  if (!given.is_number() || std::abs(given.get<double>() / alpha - 1) < 1e-4) return;
  throw UserError("{}: {} is {}, but the norm and the depths give {}; correct those keys", origin,
                  key, given.dump(), alpha);
}

}  // namespace

std::vector<ExportedTensor> ListForExport(const ModelSpec& spec) {
  const TensorTable table = WholeTable(spec);
  std::vector<ExportedTensor> tensors;
  for (const ExportedName& exported : table.ExportedNames()) {
    const TensorInfo& stored = table.tensors()[exported.tensor];
    tensors.push_back({{exported.name, stored.shape}, stored});
  }
  return tensors;
}

std::vector<NamedShape> ExportedShapes(const std::vector<ExportedTensor>& tensors) {
  std::vector<NamedShape> shapes(tensors.size());
  std::ranges::transform(tensors, shapes.begin(), &ExportedTensor::exported);
  return shapes;
}

std::string ConfigJson(const proto::Manifest& manifest) {
  const ModelSpec spec = ModelSpec::From(manifest.config());
  const proto::CorpusInfo& corpus = manifest.corpus();
  Json json = ToJson(ConfigToStore(manifest.config(), spec).model());
  json["format_version"] = kExportVersion;
  json["encoder_alpha"] = spec.encoder_scheme.alpha;
  json["decoder_alpha"] = spec.decoder_scheme.alpha;
  json["eos_id"] = corpus.eos_id();
  json["unk_id"] = corpus.unk_id();
  json["target_languages"] = ToJson(corpus).value("target_languages", Json::array());
  return json.dump(2) + "\n";
}

proto::Manifest ReadConfigJson(const std::filesystem::path& path) {
  const std::string origin = path.string();
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 8) throw UserError("{} is nested too deeply to be a model's config", origin);
    return true;
  };
  Json json;
  try {
    json = Json::parse(ReadFile(path, kMaxConfigBytes), shallow);
  } catch (const Json::exception& error) {
    throw UserError("{} is not JSON in UTF-8: {}", origin, error.what());
  }
  if (!json.is_object()) throw UserError("{} must hold one JSON object", origin);
  if (const Json version = json.value("format_version", Json(1)); version > kExportVersion) {
    throw UserError("{} has format version {}, but this deeppipe reads up to {}; use a newer one",
                    origin, version.dump(), kExportVersion);
  }

  // No tensor's shape would show that this one is wrong.
  if (!json.contains("heads")) throw UserError("{} lacks the key \"heads\"; add it", origin);

  proto::Manifest manifest;
  proto::Config unchecked;
  FromJson(json, origin, *unchecked.mutable_model());
  MergeText(ToText(unchecked), origin, *manifest.mutable_config());
  CheckModel(manifest.config().model());
  const ModelSpec spec = ModelSpec::From(manifest.config());
  CheckAlpha(json, "encoder_alpha", spec.encoder_scheme.alpha, origin);
  CheckAlpha(json, "decoder_alpha", spec.decoder_scheme.alpha, origin);

  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  FromJson(json, origin, corpus);
  corpus.set_vocab_size(spec.vocabulary);
  corpus.set_parallel(spec.depth.has_both());
  CheckIds(corpus, origin);
  return manifest;
}

}  // namespace deeppipe
