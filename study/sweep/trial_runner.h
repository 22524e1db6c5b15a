// Trains and validates one trial of a study, on the machines at hand.
#pragma once

#include "study/sweep/launcher.h"
#include "study/sweep/study_folder.h"

namespace deeppipe {

class TrialRunner {
 public:
  TrialRunner(const Launcher& launcher, const proto::Study& study, const StudyFolder& folder)
      : launcher_(launcher), study_(study), folder_(folder) {}

  // Whether the trial has a result, with all that the study now asks of it.
  bool IsDone(const SweepPoints& swept, const Point& point, const Trial& trial) const;

  // Goes on from the run's checkpoint, if it has one, and stores the result. A run that diverges
  // has a result too. Throws std::runtime_error if it fails in another way, or is stopped.
  void Run(const SweepPoints& swept, const Point& point, Trial& trial) const;

 private:
  proto::TrialResult::Skip Skip(const Trial& trial, const proto::Config& config, int ranks,
                                int span, int spans) const;

  const Launcher& launcher_;
  const proto::Study& study_;
  const StudyFolder& folder_;
};

}  // namespace deeppipe
