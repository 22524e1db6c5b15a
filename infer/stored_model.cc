#include "infer/stored_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/data_checks.h"
#include "engine/input.h"
#include "engine/loading.h"
#include "engine/used_keys.h"
#include "runtime/error.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

void RequireWriter(const proto::Manifest& manifest, const std::filesystem::path& run) {
  if (manifest.config().model().decoder_layers() == 0) {
    throw UserError("{} is encoder-only, so it neither writes nor scores a sentence", run.string());
  }
}

void SetBatches(const StoredModel::Batches& batches, proto::TrainConfig& train) {
  train.set_microbatch_tokens(batches.tokens / batches.slices);
  train.set_microbatches(batches.microbatches * batches.slices);
  if (batches.slices > 1 || train.sequence_tokens() > batches.tokens) {
    train.set_sequence_tokens(batches.tokens);
  }
}

}  // namespace

// A key of the model's shape is checked against the checkpoint's, and one replica is what all use.
void RefuseIgnoredKeys(proto::Config keys, std::string_view command,
                       std::span<const std::string_view> own) {
  const proto::ModelConfig model = std::exchange(*keys.mutable_model(), {});
  if (model.has_dropout()) keys.mutable_model()->set_dropout(0);
  if (model.has_attention_dropout()) keys.mutable_model()->set_attention_dropout(0);
  if (keys.pipeline().data_parallel() == 1) keys.mutable_pipeline()->clear_data_parallel();
  std::vector<std::string_view> used = {
      "train.precision",      "train.microbatch_tokens", "train.microbatches",
      "pipeline.schedule",    "pipeline.chunks",         "pipeline.partition",
      "pipeline.head_slices", "runtime.cuda_graphs",     "runtime.poison_slots"};
  used.insert(used.end(), own.begin(), own.end());
  used.insert(used.end(), std::begin(kDeviceKeys), std::end(kDeviceKeys));
  RequireUsedKeys(keys, used, command);
}

std::optional<int> WindowOf(const proto::Manifest& manifest, const proto::Config& keys) {
  const bool is_given = keys.train().has_sequence_tokens();
  const proto::CorpusInfo& model = manifest.corpus();
  if (is_given) CheckWindow(model, keys.train().sequence_tokens());
  if (!is_given && model.has_sliding_window())
    return std::min(model.window(), model.sliding_window());
  if (model.has_window()) return is_given ? keys.train().sequence_tokens() : model.window();
  if (!is_given) return std::nullopt;
  if (manifest.corpus().documents() ||
      (manifest.spm_model().empty() && !manifest.corpus().parallel())) {
    return keys.train().sequence_tokens();
  }
  throw UserError(
      "train.sequence_tokens would be ignored, since this model was trained on sentences, and "
      "reads each one whole; leave the key out");
}

void RequireVocabulary(const proto::Manifest& manifest, const std::filesystem::path& run) {
  if (!manifest.spm_model().empty()) return;
  throw UserError(
      "{} has no vocabulary with which to read text; {}train on a corpus of text from `deeppipe "
      "prepare`",
      run.string(),
      manifest.config().model().encoder_layers() == 0 ? "give token ids with --ids, or " : "");
}

StoredModel::StoredModel(World& world, const CheckpointChoice& choice,
                         std::span<const std::string> overrides, const Use& use) {
  proto::Config keys;
  world.Together(
      [&] {
        keys = ReadConfig("", overrides);
        RefuseIgnoredKeys(keys, use.command, use.keys);
      },
      "the keys to be read");
  UseStoredRun(world, choice, [&](StoredRun& stored) {
    engine_.reset();
    manifest_ = stored.manifest();
    steps_ = stored.Steps();
    world.Together(
        [&] {
          config_ = OverStoredConfig(keys, manifest_, stored.checkpoint());
          RequireWriter(manifest_, choice.run);
          SetBatches(use.prepare(manifest_, keys, config_), *config_.mutable_train());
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
