// Reads what a training job starts from, and makes sure that every rank has read the same.
#pragma once

#include <memory>
#include <optional>

#include "engine/input.h"
#include "train/training_run.h"

namespace deeppipe {

struct TrainingInput : Input {
  std::unique_ptr<Examples> resampled;   // At train.temperature, unless that changes nothing.
  std::optional<proto::Config> resumed;  // The checkpoint's, if the job resumes.
  google::protobuf::RepeatedPtrField<proto::KeptFile> kept_files;  // From the starting point.

  const Examples& examples() const { return resampled ? *resampled : *corpus.train; }
};

// A collective. Bad input throws SharedError.
TrainingInput ReadTrainingInput(World& world, const TrainingRequest& request,
                                const StartingPoint& start);

}  // namespace deeppipe
