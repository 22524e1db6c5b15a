#include "store/import.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "data/vocabulary.h"
#include "model/stack.h"
#include "runtime/error.h"
#include "store/checkpoint.h"
#include "store/export_format.h"
#include "store/run_folder.h"
#include "store/safetensors.h"
#include "store/stored_config.h"
#include "store/tensor_slices.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// A run on synthetic data exports none.
std::string ReadVocabulary(const fs::path& path, const proto::CorpusInfo& corpus) {
  if (!fs::exists(path)) return "";
  std::string model = ReadFile(path, kMaxSpmBytes);
  const int pieces = Vocabulary(model, path.string()).pieces();
  if (pieces > corpus.vocab_size()) {
    throw UserError("{} has {} pieces, but config.json has vocab_size {}; give the model's own",
                    path.string(), pieces, corpus.vocab_size());
  }
  return model;
}

// Another program's tensor that we would ignore, but that changes what its layers compute.
bool BelongsToTheLayers(const std::string& name) {
  const auto in_stack = [&](Stack stack) { return name.starts_with(LayerId::LayersPrefix(stack)); };
  return std::ranges::any_of(kStacks, in_stack) || name.find("layer_norm") != std::string::npos;
}

std::vector<std::string> UnusedTensors(const SafetensorsReader& weights,
                                       const std::vector<ExportedTensor>& tensors) {
  std::set<std::string> unused = weights.Names();
  for (const ExportedTensor& tensor : tensors) unused.erase(tensor.exported.name);
  for (const std::string& name : unused) {
    if (!BelongsToTheLayers(name)) continue;
    throw UserError(
        "{} has the tensor {}, but the model of config.json does not; correct that file",
        weights.path().string(), name);
  }
  return {unused.begin(), unused.end()};
}

// Keeps the first use of the shared embeddings, once the others are known to equal it.
std::vector<ExportedTensor> WithoutCopies(SafetensorsReader& weights,
                                          const std::vector<ExportedTensor>& tensors) {
  std::vector<ExportedTensor> kept;
  std::map<std::string_view, const NamedShape*> originals;
  for (const ExportedTensor& tensor : tensors) {
    const auto [entry, is_first] = originals.emplace(tensor.stored.name, &tensor.exported);
    if (is_first) {
      kept.push_back(tensor);
      continue;
    }
    const std::vector<float> first = weights.Read(*entry->second);
    if (std::memcmp(first.data(), weights.Read(tensor.exported).data(), 4 * first.size()) != 0) {
      throw UserError("{}: {} differs from {}; set share_embeddings to false in config.json",
                      weights.path().string(), tensor.exported.name, entry->second->name);
    }
  }
  return kept;
}

proto::RankFile WriteRankFile(SafetensorsReader& weights,
                              const std::vector<ExportedTensor>& tensors, const fs::path& path) {
  const std::vector<float> zeros(kMaxSliceElements);
  RankFile file(path);
  for (const ExportedTensor& tensor : tensors) {
    const std::vector<float> values = weights.Read(tensor.exported);
    for (int64_t first = 0; first < std::ssize(values); first += kMaxSliceElements) {
      const int64_t count = std::min(kMaxSliceElements, std::ssize(values) - first);
      file.Append(tensor.stored.name, first, [&](Field field) {
        return std::span(field == Field::kWeights ? &values[first] : zeros.data(), count);
      });
    }
  }
  return file.Commit();
}

}  // namespace

std::vector<std::string> ImportModel(const fs::path& folder, const fs::path& run) {
  RunFolder lock(run);
  proto::Manifest manifest = ReadConfigJson(folder / "config.json");
  manifest.mutable_config()->mutable_train()->set_precision("fp32");
  manifest.set_spm_model(ReadVocabulary(folder / "spm.model", manifest.corpus()));
  SafetensorsReader weights(folder / "model.safetensors");
  const ModelSpec spec = ModelSpec::From(manifest.config());
  const std::vector<ExportedTensor> tensors = ListForExport(spec);
  for (const ExportedTensor& tensor : tensors) weights.Require(tensor.exported);
  std::vector<std::string> unused = UnusedTensors(weights, tensors);
  const std::vector<ExportedTensor> distinct = WithoutCopies(weights, tensors);

  lock.Claim(ConfigToStore(manifest.config(), spec), /*resumes=*/false);
  fs::create_directories(PartialPath(run, 0));
  *manifest.add_rank_files() =
      WriteRankFile(weights, distinct, RankFilePath(PartialPath(run, 0), 0));
  CommitCheckpoint(run, manifest);
  return unused;
}

}  // namespace deeppipe
