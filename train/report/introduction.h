// What a job says before its first step, and after its last.
#pragma once

#include <optional>
#include <span>

#include "engine/engine.h"
#include "store/stored_config.h"
#include "train/trainer.h"
#include "train/training_input.h"

namespace deeppipe {

// A collective. It prints the model, its rates, what each rank holds of it, and any warnings.
void Introduce(Engine& engine, const TrainingInput& input, const Trainer& trainer);

// For a job that resumes, and has steps to take.
void DescribeChanges(const World& world, const proto::Progress& progress,
                     std::span<const KeyChange> changes);

// It says nothing if the best checkpoint is that of `step`.
void NameBest(const World& world, const std::filesystem::path& run,
              const std::optional<proto::Progress>& best, int64_t step);

}  // namespace deeppipe
