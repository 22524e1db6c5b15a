// One launch of `train`. It takes the steps, and hands each to the objects that validate, watch,
// save and report.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/health/health.h"
#include "train/report/extras.h"
#include "train/report/run_report.h"
#include "train/saving/checkpointer.h"
#include "train/saving/opening.h"
#include "train/saving/save_schedule.h"
#include "train/trainer.h"
#include "train/validation/validations.h"

namespace deeppipe {

// The constructor and Run are collectives.
class TrainingJob {
 public:
  // Builds the model and loads its weights. It changes nothing in the run's folder.
  TrainingJob(World& world, const TrainingRequest& request, const StartingPoint& start);

  TrainingOutcome Run(const Opening& opening);

 private:
  int64_t step() const { return trainer_.progress().step(); }
  bool Finished() const {
    return step() >= trainer_.total_steps() || validations_.patience().exhausted();
  }

  // Returns the keys that differ from the checkpoint's.
  std::vector<KeyChange> Open(const Opening& opening);
  void ValidateStoredWeights();
  StepMetrics Step(std::vector<KeyChange> changes);
  void SaveIfDue(const StepMetrics& metrics);
  void Save(const std::optional<Validation>& validation, bool in_background);
  void SaveLastStep(const std::optional<StepMetrics>& last);
  [[noreturn]] void EndInDivergence();
  [[noreturn]] void RefuseWeights();
  TrainingOutcome Conclude(const std::filesystem::path& run);

  World& world_;
  Stopping stopping_;
  const TrainingInput input_;
  Engine engine_;
  Optimizer optimizer_;
  Trainer trainer_;
  Extras extras_;
  Validations validations_;
  Health health_;
  SaveSchedule saves_;
  std::optional<double> initial_valid_nll_;
  // These two are opened with the run's folder. A job that has nothing to do has no report.
  std::optional<Checkpointer> checkpointer_;
  std::optional<RunReport> report_;
};

}  // namespace deeppipe
