// Watches a run for stalls, jumps in the loss and gradients that are not finite, and says what to
// do about each.
#pragma once

#include <optional>
#include <string>

#include "train/health/spike_watch.h"
#include "train/health/stall_watch.h"
#include "train/stopping.h"
#include "train/training_input.h"
#include "train/validation/validator.h"

namespace deeppipe {

inline constexpr std::string_view kDivergenceCure =
    "lower optimizer.lr, or raise optimizer.warmup_steps";

// It reads only figures that all ranks share. The methods that give a warning are collectives.
class Health {
 public:
  Health(const TrainingInput& input, const proto::Progress& progress, Validator& validator,
         Stopping& stopping);

  // Takes in a step, and returns a warning if there is cause for one.
  std::optional<std::string> Observe(const StepMetrics& metrics);
  // The same for the weights after the job's last step, whose loss no further step will show.
  std::optional<std::string> JudgeLastWeights(int64_t step);

  int skips_in_a_row() const { return skips_in_a_row_; }
  bool diverged() const { return skips_in_a_row_ >= kMostSkipsInARow; }
  // The last step whose weights gave a loss in line with those before.
  int64_t sound_step() const { return spikes_.state().step(); }
  void Store(proto::Progress& progress) const;

 private:
  static constexpr int kMostSkipsInARow = 5;

  Validator& validator_;
  Stopping& stopping_;
  std::optional<StallWatch> stalls_;  // Synthetic data has nothing to learn.
  SpikeWatch spikes_;
  int skips_in_a_row_ = 0;
};

}  // namespace deeppipe
