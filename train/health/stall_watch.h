// Notices when a run has stalled. It waits until the run has had time to learn, so that a slow
// start draws no warning.
#pragma once

#include <optional>
#include <string>

#include "proto/checkpoint.pb.h"
#include "proto/config.pb.h"
#include "runtime/function_ref.h"
#include "train/report/metrics.h"

namespace deeppipe {

// It reads only figures that all ranks share, so all ranks decide alike.
class StallWatch {
 public:
  // `baseline` is the piece counts' loss. `state` is empty for a new run.
  StallWatch(const proto::Config& config, double baseline, proto::StallState state);

  // Takes in a step. `sample_source_gain` is called at most once, when the run has first had time
  // to learn. Returns a warning the first time that the run is found stalled.
  std::optional<std::string> Observe(const StepMetrics& metrics,
                                     FunctionRef<std::optional<double>()> sample_source_gain);

  const proto::StallState& state() const { return state_; }

 private:
  bool HasHadTime(int64_t step) const;
  std::optional<std::string> LossSymptom(int64_t step) const;
  std::string Cure() const;

  const proto::Config& config_;
  double baseline_;
  proto::StallState state_;
  bool sampled_ = false;
  bool warned_ = false;
};

}  // namespace deeppipe
