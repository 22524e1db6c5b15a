#include "store/export_format.h"

#include <fmt/ranges.h>
#include <glog/logging.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "data/special_ids.h"
#include "data/vocabulary.h"
#include "model/config.h"
#include "model/section.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/json_file.h"
#include "store/kept_files.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;
using Json = nlohmann::ordered_json;

constexpr int kExportVersion = 1;
constexpr const char* kSpmChecksum = "spm_crc32";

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
  if ((corpus.has_window() && corpus.window() < 2) ||
      (corpus.has_sliding_window() && corpus.sliding_window() < 2))
    throw UserError("{}: a window must be at least 2", origin);
  std::vector<int32_t> ids = EndsOf(corpus);
  ids.insert(ids.end(), {corpus.eos_id(), corpus.unk_id(), corpus.bos_id()});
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

void CheckVersion(const Json& json, const std::string& origin) {
  const Json version = json.value("format_version", Json(kExportVersion));
  if (!version.is_number()) {
    throw UserError("{}: format_version must be a number without quotes; write {}", origin,
                    kExportVersion);
  }
  if (version > kExportVersion) {
    throw UserError("{} has format version {}, but this deeppipe reads up to {}; use a newer one",
                    origin, version.dump(), kExportVersion);
  }
}

// A key that we do not know may well say that the model computes something else.
void CheckKeys(const Json& json, const std::string& origin) {
  std::vector<std::string> missing;
  // No tensor's shape would show that a default is wrong for one of these.
  for (const char* key : {"heads", "norm", "activation"}) {
    if (json.value(key, Json()).is_null()) missing.push_back(fmt::format("\"{}\"", key));
  }
  const Json ours = ConfigJson({});
  std::vector<std::string> unknown;
  for (const auto& entry : json.items()) {
    const std::string& key = entry.key();
    if (ours.contains(key) || proto::CorpusInfo::descriptor()->FindFieldByName(key) != nullptr ||
        proto::ModelConfig::descriptor()->FindFieldByName(key) != nullptr)
      continue;
    if (unknown.size() < 12) unknown.push_back(fmt::format("\"{:.40}\"", key));
  }
  std::vector<std::string> faults;
  if (!missing.empty())
    faults.push_back(fmt::format("lacks the key(s) {}", fmt::join(missing, ", ")));
  if (!unknown.empty())
    faults.push_back(fmt::format("has the unknown key(s) {}", fmt::join(unknown, ", ")));
  if (faults.empty()) return;
  throw UserError(
      "{} {}. Describe the model with the `model` keys of `deeppipe train --help`, and remove any "
      "key that does not change what it computes",
      origin, fmt::join(faults, ", and "));
}

Json ChecksumOf(std::string_view spm_model) {
  return spm_model.empty() ? Json() : Json(Crc32(std::as_bytes(std::span(spm_model))));
}

// A run on synthetic data exports no vocabulary.
void AddVocabulary(const std::filesystem::path& path, const Json& json, proto::Manifest& manifest) {
  if (!std::filesystem::exists(path)) return;
  manifest.set_spm_model(ReadFile(path, kMaxSpmBytes));
  const Vocabulary vocabulary(manifest.spm_model(), path.string());
  const proto::CorpusInfo own = vocabulary.Describe({}, true);
  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  if (!corpus.has_eos_id()) corpus.set_eos_id(own.eos_id());
  if (!corpus.has_unk_id()) corpus.set_unk_id(own.unk_id());
  if (corpus.parallel() && vocabulary.HasTags() && !json.contains("target_languages")) {
    throw UserError(
        "{} has languages' tags, but config.json lacks the key \"target_languages\". List each as "
        "{{\"name\": \"de\", \"tag_id\": 3}}, or give [] if the model's sources had no tag",
        path.string());
  }
  // Only the end of sentence and the tags may come after the pieces.
  int size = std::max(vocabulary.pieces(), corpus.eos_id() == own.eos_id() ? own.vocab_size() : 0);
  for (const auto& language : corpus.target_languages())
    size += language.tag_id() >= vocabulary.pieces() ? 1 : 0;
  if (size != corpus.vocab_size()) {
    throw UserError("{} has {} pieces, but config.json has vocab_size {}; give the model's own",
                    path.string(), vocabulary.pieces(), corpus.vocab_size());
  }
  const Json checksum = json.value(kSpmChecksum, Json());
  if (checksum.is_null() || checksum == ChecksumOf(manifest.spm_model())) return;
  throw UserError("{} is not the one that was exported with this model; give the model's own",
                  path.string());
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

Json ConfigJson(const proto::Manifest& manifest) {
  const ModelSpec spec = SpecOf(manifest.config());
  const proto::CorpusInfo& corpus = manifest.corpus();
  Json json = ToJson(ConfigToStore(manifest.config(), spec).model());
  json.erase("start");
  json["format_version"] = kExportVersion;
  json["encoder_alpha"] = spec.encoder_scheme.alpha;
  json["decoder_alpha"] = spec.decoder_scheme.alpha;
  json["eos_id"] = corpus.eos_id();
  json["unk_id"] = corpus.unk_id();
  json["target_languages"] = ToJson(corpus).value("target_languages", Json::array());
  if (corpus.has_default_target()) json["default_target"] = corpus.default_target();
  if (corpus.documents()) json["documents"] = true;
  if (corpus.has_longest_side()) json["longest_side"] = corpus.longest_side();
  if (corpus.has_window()) json["window"] = corpus.window();
  if (corpus.has_sliding_window()) json["sliding_window"] = corpus.sliding_window();
  if (corpus.has_bos_id()) json["bos_id"] = corpus.bos_id();
  if (corpus.has_ends()) json["ends"] = {{"ids", EndsOf(corpus)}};
  json[kSpmChecksum] = ChecksumOf(manifest.spm_model());
  json["crc32"] = Json::object();
  return json;
}

proto::Manifest ReadExportedModel(const std::filesystem::path& folder) {
  const std::string origin = folder / kExportedConfig;
  const Json json = ReadJson(origin);
  CheckVersion(json, origin);
  CheckKeys(json, origin);

  proto::Manifest manifest;
  proto::Config unchecked;
  FromJson(json, origin, *unchecked.mutable_model());
  MergeText(ToText(unchecked), origin, *manifest.mutable_config());
  CheckModel(manifest.config().model());
  const ModelSpec spec = SpecOf(manifest.config());
  CheckAlpha(json, "encoder_alpha", spec.encoder_scheme.alpha, origin);
  CheckAlpha(json, "decoder_alpha", spec.decoder_scheme.alpha, origin);

  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  FromJson(json, origin, corpus);
  corpus.set_vocab_size(spec.vocabulary);
  corpus.set_parallel(spec.depth.has_both());
  AddVocabulary(folder / kExportedVocabulary, json, manifest);
  CheckIds(corpus, origin);
  if (const Json files = json.value("crc32", Json()); files.contains(kOriginalConfig)) {
    for (const auto& file : files.items()) {
      if (std::error_code absent; exists(folder / file.key(), absent)) continue;
      throw UserError("{} lacks {}, which was exported with the model; copy the folder again",
                      folder.string(), file.key());
    }
    ReadKeptFiles(folder, kOriginalConfig, manifest);
  }
  // Earlier releases wrote no window, and had trained on none longer than this.
  if (corpus.documents() && !corpus.has_window() && corpus.longest_side() > 1) {
    corpus.set_window(corpus.longest_side());
  }
  return manifest;
}

}  // namespace deeppipe
