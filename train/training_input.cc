#include "train/training_input.h"

#include <optional>

#include "runtime/error.h"
#include "store/checkpoint.h"
#include "train/optimizer/learning_rate.h"

namespace deeppipe {
namespace {

TrainingInput Read(const TrainingRequest& request) {
  const bool resumes = !ListCheckpoints(request.out).empty();
  std::optional<StoredRun> stored;
  if (resumes) {
    stored = OpenStoredRun(request.out);
    if (stored->checkpoint == request.out) {
      throw UserError("--out={} is one checkpoint; name the run's folder, two levels up",
                      request.out.string());
    }
  } else if (!request.config.train().init_from().empty()) {
    stored = OpenStoredRun(request.config.train().init_from());
  }
  TrainingInput input = {
      ResolveInput(request.config, request.data, {stored ? &*stored : nullptr, resumes}), nullptr,
      resumes};
  if (!input.config.optimizer().has_lr()) {
    input.config.mutable_optimizer()->set_lr(DefaultRate(input.config.model()));
  }
  const Corpus& corpus = input.corpus;
  if (const double temperature = input.config.train().temperature();
      temperature > 1 && corpus.train_directions.size() > 1) {
    input.resampled = AtTemperature(*corpus.train, corpus.train_directions, temperature);
  }
  return input;
}

}  // namespace

TrainingInput ReadTrainingInput(World& world, const TrainingRequest& request) {
  TrainingInput input;
  world.Together([&] { input = Read(request); }, "the config and the corpus to be read");
  world.RequireSame(input.resumes ? "resumes" : "starts", "view of --out",
                    "put the run's folder on a file system that all hosts share");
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
