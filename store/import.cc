#include "store/import.h"

#include <algorithm>
#include <map>
#include <set>

#include "model/config.h"
#include "model/spec/stack.h"
#include "runtime/error.h"
#include "store/checkpoint.h"
#include "store/checkpoint_list.h"
#include "store/export_format.h"
#include "store/run_folder.h"
#include "store/safetensors.h"
#include "store/stored_config.h"
#include "store/tensor_slices.h"
#include "store/transformers/llama.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// Another program's tensor that we would ignore, but that changes what its layers compute.
bool BelongsToTheLayers(const std::string& name) {
  if (name.starts_with("model.")) return !name.ends_with("rotary_emb.inv_freq");
  const auto in_stack = [&](Stack stack) { return name.starts_with(LayerId::LayersPrefix(stack)); };
  return std::ranges::any_of(kStacks, in_stack) || name.find("layer_norm") != std::string::npos;
}

std::vector<std::string> UnusedTensors(const SafetensorsReader& weights,
                                       const std::vector<ExportedTensor>& tensors) {
  std::set<std::string> unused = weights.Names();
  for (const ExportedTensor& tensor : tensors) unused.erase(weights.StoredAs(tensor.exported.name));
  for (const std::string& name : unused) {
    if (!BelongsToTheLayers(name)) continue;
    throw UserError(
        "{} has the tensor {}, but the model of config.json does not; correct that file",
        weights.path().string(), name);
  }
  return {unused.begin(), unused.end()};
}

// Each stored tensor once, under a name by which the file has it. A file may hold shared embeddings
// once for all their uses, or else as copies, which must be equal.
std::vector<ExportedTensor> WithoutCopies(const SafetensorsReader& weights,
                                          const std::vector<ExportedTensor>& tensors) {
  const std::set<std::string> names = weights.Names();
  std::vector<ExportedTensor> kept;
  std::map<std::string_view, size_t> places;
  for (const ExportedTensor& tensor : tensors) {
    const NamedShape found = {weights.StoredAs(tensor.exported.name), tensor.exported.shape};
    const auto [place, is_first] = places.emplace(tensor.stored.name, kept.size());
    if (is_first) kept.push_back({found, tensor.stored});
    NamedShape& original = kept[place->second].exported;
    if (!names.contains(found.name)) continue;
    if (!names.contains(original.name)) original = found;
    if (found.name == original.name || weights.Read(found) == weights.Read(original)) continue;
    throw UserError(
        "{}: {} differs from {}; set {} to false in config.json", weights.path().string(),
        found.name, original.name,
        found.name.starts_with("lm_head.") ? "tie_word_embeddings" : "share_embeddings");
  }
  for (const ExportedTensor& tensor : kept) weights.Require(tensor.exported);
  return kept;
}

// Whether the run is this very import, and nothing more.
bool HoldsOnly(const fs::path& run, const proto::Manifest& manifest) {
  const std::vector<ListedCheckpoint> list = ReadCheckpointList(run);
  return list.size() == 1 &&
         ReadManifest(list[0].folder).SerializeAsString() == manifest.SerializeAsString();
}

proto::RankFile WriteRankFile(const SafetensorsReader& weights,
                              const std::vector<ExportedTensor>& tensors, const fs::path& path) {
  RankFile file(path);
  for (const ExportedTensor& tensor : tensors) {
    const std::vector<float> values = weights.Read(tensor.exported);
    for (int64_t first = 0; first < std::ssize(values); first += kMaxSliceElements) {
      const int64_t count = std::min(kMaxSliceElements, std::ssize(values) - first);
      file.Append(tensor.stored.name, first, [&](Field field) {
        return std::span(&values[first], field == Field::kWeights ? count : 0);
      });
    }
  }
  return file.Commit();
}

}  // namespace

std::vector<std::string> ImportModel(const fs::path& folder, const fs::path& run) {
  const RunFolder out(run);
  const bool is_llama = transformers::IsTransformersFolder(folder);
  proto::Manifest manifest = (is_llama ? transformers::ReadLlamaFolder : ReadExportedModel)(folder);
  manifest.mutable_config()->mutable_train()->set_precision("fp32");
  manifest.mutable_progress()->set_periodic(true);
  manifest.set_imported(true);
  const SafetensorsReader weights(folder / kExportedWeights);
  const ModelSpec spec = SpecOf(manifest.config());
  std::vector<ExportedTensor> tensors = ListForExport(spec);
  for (auto& [exported, stored] : tensors) {
    if (is_llama) exported.name = transformers::LlamaName(exported.name);
  }
  const std::vector<ExportedTensor> distinct = WithoutCopies(weights, tensors);
  std::vector<std::string> unused = UnusedTensors(weights, tensors);
  const fs::path drafted = RankFilePath(out.Draft(), 0);
  *manifest.add_rank_files() = WriteRankFile(weights, distinct, drafted);

  if (HoldsOnly(run, manifest)) return unused;
  if (!ListCheckpoints(run).empty() || fs::exists(run / "metrics.jsonl")) {
    throw UserError("{} already holds a run; choose another --out", run.string());
  }
  out.Tidy({});
  fs::create_directories(PartialPath(run, 0));
  fs::rename(drafted, RankFilePath(PartialPath(run, 0), 0));
  out.StoreConfig(ConfigToStore(manifest.config(), spec));
  CommitCheckpoint(run, manifest);
  return unused;
}

}  // namespace deeppipe
