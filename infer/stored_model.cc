#include "infer/stored_model.h"

#include <numeric>

#include "engine/input.h"
#include "engine/loading.h"
#include "runtime/error.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

void RequireWriter(const proto::Manifest& manifest, const std::filesystem::path& run) {
  if (manifest.config().model().decoder_layers() == 0) {
    throw UserError("{} is encoder-only, so it neither writes nor scores a sentence", run.string());
  }
}

}  // namespace

void RequireVocabulary(const proto::Manifest& manifest, const std::filesystem::path& run) {
  if (!manifest.spm_model().empty()) return;
  throw UserError(
      "{} has no vocabulary with which to read text; {}train on a corpus of text from `deeppipe "
      "prepare`",
      run.string(),
      manifest.config().model().encoder_layers() == 0 ? "give token ids with --ids, or " : "");
}

StoredModel::StoredModel(World& world, const CheckpointChoice& choice,
                         std::span<const std::string> overrides, Prepare prepare) {
  UseStoredRun(world, choice, [&](StoredRun& stored) {
    engine_.reset();
    manifest_ = stored.manifest();
    steps_ = stored.Steps();
    world.Together(
        [&] {
          config_ =
              OverStoredConfig(ReadConfig("", overrides), manifest_.config(), stored.checkpoint());
          RequireWriter(manifest_, choice.run);
          prepare(manifest_, config_);
        },
        "the input to be read");
    engine_ = std::make_unique<Engine>(world, config_, manifest_.corpus(),
                                       EngineOptions{Purpose::kInference});
    ReadTogether(world, [&] {
      engine_->stages().weights().Set([&](const TensorInfo& tensor, std::span<float> values) {
        stored.ReadWeights(tensor, values);
      });
    });
  });
}

DecoderRoom StoredModel::RoomToDecode() const {
  // A decoder has messages of its own, so the plan's slots are never allocated.
  const proto::Plan& plan = engine_->evaluation().plan;
  const auto& slots = plan.ranks(engine_->rank().place.rank).slot_bytes();
  return {*engine_, plan.microbatches(),
          std::reduce(slots.begin(), slots.end(), engine_->SpareBytes())};
}

}  // namespace deeppipe
