// Makes a run's folder ready for a job, and says what each of the job's checkpoints will hold.
#pragma once

#include <filesystem>
#include <span>

#include "engine/engine.h"
#include "store/run_folder.h"
#include "train/training_input.h"

namespace deeppipe {

struct Opening {
  const std::filesystem::path& run;
  const RunFolder* folder = nullptr;               // Only the coordinator has it.
  std::span<const std::filesystem::path> damaged;  // The checkpoints that were passed over.
};

// All of a manifest but the progress, the probes' origin and the ranks' files.
proto::Manifest ManifestOf(const TrainingInput& input, const ModelSpec& spec);

// A collective. Unless the job `trains`, the run's config stays as it is.
void OpenRun(Engine& engine, const Opening& opening, const proto::Config& to_store, bool trains);

}  // namespace deeppipe
