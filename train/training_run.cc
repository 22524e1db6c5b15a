#include "train/training_run.h"

#include <optional>
#include <vector>

#include "engine/loading.h"
#include "train/training_job.h"

namespace deeppipe {

TrainingOutcome RunTraining(World& world, const TrainingRequest& request) {
  std::optional<RunFolder> folder;
  world.Together(
      [&] {
        if (world.is_coordinator()) folder.emplace(request.out);
      },
      "the run's folder");
  const bool resumes = !ListCheckpoints(request.out).empty();
  const std::string& init_from = request.config.train().init_from();
  world.RequireSame(resumes ? "resumes" : "starts", "view of --out",
                    "put the run's folder on a file system that all hosts share");
  world.RequireSame(init_from, "config", "give every rank the same --config file and keys");

  std::optional<TrainingJob> job;
  std::vector<std::filesystem::path> damaged;
  const auto start_from = [&](StoredRun& stored) {
    job.emplace(world, request, StartingPoint{&stored, resumes});
  };
  if (resumes) {
    damaged = UseStoredRun(world, {request.out}, start_from);
  } else if (!init_from.empty()) {
    UseStoredRun(world, {init_from}, start_from);
  } else {
    job.emplace(world, request, StartingPoint{});
  }
  return job->Run({request.out, folder ? &*folder : nullptr, damaged});
}

}  // namespace deeppipe
