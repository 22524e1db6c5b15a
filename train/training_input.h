// Reads what a training job starts from, and makes sure that every rank has read the same.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/piece_counts.h"
#include "engine/input.h"
#include "train/training_run.h"

namespace deeppipe {

struct TrainingInput : Input {
  std::unique_ptr<Examples> resampled;   // At train.temperature, unless that changes nothing.
  std::optional<proto::Config> resumed;  // The checkpoint's, if the job resumes.
  bool resumes_import = false;  // Such a checkpoint has no keys of training that could change.
  DataCursor cursor;            // Where the job starts.
  bool remixed = false;         // Whether a resume has changed the corpora's shares.
  std::unique_ptr<PieceCounts> counts;  // Synthetic data has none.
  std::vector<std::string> idle_keys;   // Of the config file, as IdleKeys gives them.
  google::protobuf::RepeatedPtrField<proto::KeptFile> kept_files;  // From the starting point.

  const Examples& examples() const { return resampled ? *resampled : *corpus.train; }
};

// A collective. Bad input throws SharedError.
TrainingInput ReadTrainingInput(World& world, const TrainingRequest& request,
                                const StartingPoint& start);

}  // namespace deeppipe
