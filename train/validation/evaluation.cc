#include "train/validation/evaluation.h"

#include <optional>

#include "engine/input.h"
#include "engine/loading.h"
#include "infer/stored_model.h"
#include "model/config.h"
#include "runtime/error.h"
#include "runtime/io/ticker.h"
#include "train/idle_keys.h"
#include "train/validation/validator.h"

namespace deeppipe {
namespace {

proto::Config ReadKeys(std::span<const std::string> overrides) {
  constexpr std::string_view kOwnKeys[] = {"train.sequence_tokens", "train.valid_beam",
                                           "pipeline.data_parallel"};
  proto::Config keys = ReadConfig("", overrides);
  RefuseIgnoredKeys(keys, "evaluate", kOwnKeys);
  return keys;
}

// The baseline goes by the shares, so the run's own mixture gets the run's.
void WeighAsTheRun(const proto::Manifest& manifest, Corpus& corpus) {
  auto* mixture = dynamic_cast<Mixture*>(corpus.train.get());
  if (mixture == nullptr ||
      manifest.corpus().train_fingerprint() != corpus.info.train_fingerprint())
    return;
  const auto& weights = manifest.config().train().data_weights();
  if (weights.size() == std::ssize(mixture->parts()))
    mixture->SetWeights(std::vector(weights.begin(), weights.end()));
}

Input ReadInput(const proto::Config& keys, const EvaluationRequest& request, bool on_gpu,
                StoredRun& stored) {
  if (request.data == kSynthetic)
    throw UserError("evaluate needs a prepared corpus; write ./synthetic if that is its name");
  Input input = ResolveInput(keys, request.data, on_gpu, {&stored, true, /*only_evaluates=*/true});
  if (input.corpus.valid == nullptr) {
    throw UserError("{} has no validation text; prepare it with --valid", request.data);
  }
  WeighAsTheRun(stored.manifest(), input.corpus);
  proto::TrainConfig& train = *input.config.mutable_train();
  train.set_validate_every(1);
  if (keys.train().has_valid_beam()) train.clear_best_by();
  RefuseIdleArguments(input, keys);
  const ModelSpec spec = SpecOf(input.config);
  if (request.skipped_layers.end() > spec.depth.total()) {
    throw UserError("--skip_layers ends at {}, but the model's layers are 0 to {}",
                    request.skipped_layers.end() - 1, spec.depth.total() - 1);
  }
  train.set_microbatch_tokens(
      CapacityToEvaluate(spec, LongestValidated(input.config, input.corpus)));
  return input;
}

}  // namespace

EvaluationResult EvaluateStoredModel(World& world, const EvaluationRequest& request) {
  proto::Config keys;
  world.Together([&] { keys = ReadKeys(request.overrides); }, "the keys to be read");
  world.set_timeout_seconds(keys.runtime().timeout_seconds());
  const bool on_gpu = RunsOnGpus(world, keys.runtime());
  EvaluationResult result;
  UseStoredRun(world, request.model, [&](StoredRun& stored) {
    Input input;
    std::optional<PieceCounts> counts;
    world.Together(
        [&] {
          input = ReadInput(keys, request, on_gpu, stored);
          counts.emplace(*input.corpus.train, input.corpus.info.vocab_size());
        },
        "the corpus to be read");
    world.RequireSame(std::to_string(input.corpus.valid_fingerprint), "data",
                      "give every host the same prepared corpus at --data");
    Engine engine(world, input.config, input.corpus.info,
                  {.purpose = Purpose::kInference, .skipped_layers = request.skipped_layers});
    ReadTogether(world, [&] {
      engine.stages().weights().Set([&](const TensorInfo& tensor, std::span<float> values) {
        stored.ReadWeights(tensor, values);
      });
    });
    std::optional<Ticker> ticker;
    if (world.is_coordinator()) ticker.emplace("evaluating");
    Validator validator(engine, input.config, input.corpus, &*counts, [] { return false; });
    result = {stored.manifest().progress().step(), validator.Validate()};
  });
  return result;
}

}  // namespace deeppipe
