// Looks for a faster way to split a step's tokens: among more or fewer replicas, and into larger or
// smaller micro-batches, which may be slices of a window. Either changes the weights' bits, so the
// result is only ever advice.
#pragma once

#include <optional>
#include <string>

#include "data/corpus.h"
#include "engine/planning/job_plan.h"
#include "runtime/function_ref.h"

namespace deeppipe {

struct Split {
  proto::Config config;
  double step_seconds = 0;

  // As arguments of `train`. It has only the keys that differ from `other`'s.
  std::string KeysBeside(const proto::Config& other) const;
};

struct SplitSearch {
  const Job& job;
  const proto::Cluster& cluster;
  const Corpus& corpus;
  double to_beat = 0;  // Seconds for a step.
  bool sizes = true;   // Whether the micro-batches' size may change.
  int most_plans = 1;  // How many of the most promising splits are planned in full.
};

// Why the search would not look at this job, if it would not.
std::optional<std::string_view> WhyNotSplit(const proto::Config& config, const Corpus& corpus);

// `step_seconds` plans a job, or throws UserError.
std::optional<Split> FindFasterSplit(const SplitSearch& search,
                                     FunctionRef<double(const Job&)> step_seconds);

}  // namespace deeppipe
