#include "train/training_input.h"

#include <algorithm>

#include "data/special_ids.h"
#include "engine/data_checks.h"
#include "engine/device.h"
#include "runtime/error.h"
#include "train/idle_keys.h"
#include "train/optimizer/learning_rate.h"
#include "train/validation/valid_translations.h"

namespace deeppipe {
namespace {

// The step is stored, so that repeating the command skips the data only once.
void PlaceSkip(const StartingPoint& start, proto::TrainConfig& train) {
  if (train.skip_data_steps() == 0) return;
  const proto::Manifest& stored =
      start.resumes ? start.stored->manifest() : proto::Manifest::default_instance();
  const int64_t next = stored.progress().step() + 1;
  if (!train.has_skip_data_at()) train.set_skip_data_at(next);
  const proto::TrainConfig& before = stored.config().train();
  const bool same = train.skip_data_at() == before.skip_data_at() &&
                    train.skip_data_steps() == before.skip_data_steps();
  if (same || train.skip_data_at() >= next) return;
  throw UserError(
      "train.skip_data_at is {}, but the run is already past that step; set it to {} or more, or "
      "move the later checkpoints out of the run",
      train.skip_data_at(), next);
}

// Checkpoints remember how long the texts were that the model has learnt from.
void NoteLengths(const StartingPoint& start, Input& input) {
  const proto::TrainConfig& train = input.config.train();
  proto::CorpusInfo& info = input.corpus.info;
  const bool synthetic = input.corpus.synthetic();
  if (synthetic && start.stored != nullptr && start.stored->manifest().corpus().documents()) {
    info = DocumentsInModelsIds(info, start.stored->manifest().corpus());
  }
  const int longest = std::min(input.corpus.train->LengthBound(), BatchShapeOf(train).tokens);
  info.set_longest_side(std::max(info.longest_side(), longest));
  if (info.has_window()) {
    info.set_window(std::max(info.window(), longest));
  } else if (train.has_sequence_tokens() && !info.parallel() && (info.documents() || synthetic)) {
    info.set_window(train.sequence_tokens());
  }
}

// A corpus that is new starts from its beginning. After any change, no corpus is owed tokens.
void FindCursor(const proto::Manifest& stored, TrainingInput& input) {
  input.cursor = {stored.progress().epoch(), stored.progress().position()};
  const Mixture* mixture = input.corpus.mixture();
  if (mixture == nullptr) return;
  const std::vector<proto::DataPlace> places = DataPlacesOf(stored);
  for (const Mixture::Part& part : mixture->parts()) {
    const auto found =
        std::ranges::find(places, part.fingerprint, &proto::DataPlace::train_fingerprint);
    const proto::DataPlace& place =
        found == places.end() ? proto::DataPlace::default_instance() : *found;
    input.cursor.parts.push_back(
        {.epoch = place.epoch(), .position = place.position(), .owed = place.owed()});
    input.remixed |= place.share() != part.share;
  }
  if (!input.remixed) return;
  for (DataCursor& part : input.cursor.parts) part.owed = 0;
}

TrainingInput Read(const TrainingRequest& request, bool on_gpu, const StartingPoint& start) {
  TrainingInput input = {ResolveInput(request.config, request.data, on_gpu, start)};
  CheckValidationKeys(input.config, input.corpus);
  RefuseIdleArguments(input, request.arguments);
  input.idle_keys = IdleKeys(input, request.config);
  if (start.resumes) {
    if (start.stored->checkpoint() == request.out) {
      throw UserError("--out={} is one checkpoint; name the run's folder, two levels up",
                      request.out.string());
    }
    FindCursor(start.stored->manifest(), input);
    input.resumed = start.stored->manifest().config();
    input.resumes_import = start.stored->manifest().imported();
  }
  if (start.stored != nullptr) input.kept_files = start.stored->manifest().kept_files();
  PlaceSkip(start, *input.config.mutable_train());
  NoteLengths(start, input);
  if (!input.config.optimizer().has_lr()) {
    input.config.mutable_optimizer()->set_lr(DefaultRate(input.config.model()));
  }
  if (!input.config.optimizer().has_warmup_steps()) {
    input.config.mutable_optimizer()->set_warmup_steps(DefaultWarmup(input.config));
  }
  const Corpus& corpus = input.corpus;
  if (const double temperature = input.config.train().temperature();
      temperature > 1 && corpus.train_directions.size() > 1) {
    input.resampled = AtTemperature(*corpus.train, corpus.train_directions, temperature);
  }
  if (!corpus.synthetic()) {
    input.counts =
        std::make_unique<PieceCounts>(input.examples(), input.config.model().vocab_size());
  }
  return input;
}

}  // namespace

TrainingInput ReadTrainingInput(World& world, const TrainingRequest& request,
                                const StartingPoint& start) {
  const bool on_gpu = RunsOnGpus(world, request.config.runtime());
  TrainingInput input;
  world.Together([&] { input = Read(request, on_gpu, start); },
                 "the config and the corpus to be read");
  // Hosts may well differ in their threads and memory.
  proto::Config shared = input.config;
  shared.clear_runtime();
  world.RequireSame(shared.SerializeAsString(), "config",
                    "give every rank the same --config file and keys");
  world.RequireSame(input.corpus.info.SerializeAsString(), "data",
                    "give every host the same prepared corpus at --data");
  return input;
}

}  // namespace deeppipe
