#include "infer/stored_model.h"

#include <utility>

#include "engine/input.h"
#include "engine/loading.h"
#include "runtime/error.h"
#include "store/stored_config.h"

namespace deeppipe {

StoredModel StoredModel::Open(const std::filesystem::path& run,
                              std::span<const std::string> overrides) {
  StoredRun stored = OpenStoredRun(run);
  proto::Config config =
      OverStoredConfig(ReadConfig("", overrides), stored.manifest.config(), stored.checkpoint);
  if (config.model().decoder_layers() == 0) {
    throw UserError("{} is encoder-only, so it neither writes nor scores a sentence", run.string());
  }
  if (stored.manifest.spm_model().empty()) {
    throw UserError("{} has no vocabulary; train on a corpus from `deeppipe prepare`",
                    run.string());
  }
  return {run, std::move(stored.manifest), std::move(config)};
}

StoredModel StoredModel::OpenForDecoding(const std::filesystem::path& run,
                                         std::span<const std::string> overrides, int ranks) {
  constexpr int kCapacity = 1024;
  StoredModel model = Open(run, overrides);
  const proto::TrainConfig user = ReadConfig("", overrides).train();
  proto::TrainConfig& train = *model.config.mutable_train();
  if (!user.has_microbatch_tokens()) train.set_microbatch_tokens(kCapacity);
  if (!user.has_microbatches()) train.set_microbatches(ranks);
  model.config.mutable_pipeline()->clear_data_parallel();
  return model;
}

std::unique_ptr<Engine> StoredModel::Load(World& world, int average) const {
  auto engine = std::make_unique<Engine>(world, config, manifest.corpus(),
                                         EngineOptions{Purpose::kInference});
  ReadWeights(world, run, average, [&](const proto::Manifest& /*newest*/, TensorSource read) {
    engine->stages().weights().Set(read);
  });
  return engine;
}

}  // namespace deeppipe
