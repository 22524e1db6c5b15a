// Validates a stored model on any corpus of its vocabulary, as its run would.
#pragma once

#include <span>
#include <string>

#include "model/spec/stack.h"
#include "parallel/comm/world.h"
#include "store/checkpoint_list.h"
#include "train/report/metrics.h"

namespace deeppipe {

struct EvaluationRequest {
  CheckpointChoice model;
  std::string data;
  std::span<const std::string> overrides;
  Range skipped_layers;
};

struct EvaluationResult {
  int64_t step = 0;
  Validation validation;
};

// A collective. Bad input throws SharedError.
EvaluationResult EvaluateStoredModel(World& world, const EvaluationRequest& request);

}  // namespace deeppipe
