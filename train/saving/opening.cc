#include "train/saving/opening.h"

#include "model/description.h"
#include "runtime/error.h"
#include "store/stored_config.h"
#include "train/saving/shared_folder.h"

namespace deeppipe {
namespace {

void RequireRoom(const std::filesystem::path& run, const ModelSpec& spec) {
  const int64_t bytes = CountTrainedNumbers(spec) * kFloatBytes;
  std::error_code absent;
  if (HasRoom(is_directory(run / "checkpoints", absent) ? run / "checkpoints" : run, bytes)) return;
  throw UserError(
      "{} has no room for a checkpoint, which takes {}; make room on its disk, or choose another "
      "--out",
      run.string(), FormatBytes(bytes));
}

}  // namespace

proto::Manifest ManifestOf(const TrainingInput& input, const ModelSpec& spec) {
  proto::Manifest manifest;
  *manifest.mutable_config() = ConfigToStore(input.config, spec);
  *manifest.mutable_corpus() = input.corpus.info;
  manifest.set_spm_model(input.corpus.spm_model);
  *manifest.mutable_kept_files() = input.kept_files;
  manifest.set_imported(false);
  return manifest;
}

void OpenRun(Engine& engine, const Opening& opening, const proto::Config& to_store, bool trains) {
  World& world = engine.rank().world;
  const bool saves = to_store.train().save();
  if (world.size() > 1 && saves) {
    const std::string fault = FindUnsharedFolder(world, opening.run);
    if (!fault.empty()) throw SharedError(fault + " for --out", true);
  }
  world.Together(
      [&] {
        if (opening.folder == nullptr) return;
        opening.folder->Tidy(opening.damaged);
        if (trains && saves) RequireRoom(opening.run, engine.spec());
        if (trains) opening.folder->StoreConfig(to_store);
      },
      "the run's folder");
}

}  // namespace deeppipe
