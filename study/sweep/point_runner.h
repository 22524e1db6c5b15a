// Simulates one point of a study, and runs it for real where it can.
#pragma once

#include <filesystem>

#include "study/forecast/forecast.h"
#include "study/sweep/launcher.h"
#include "study/sweep/study_folder.h"

namespace deeppipe {

class PointRunner {
 public:
  // The folder keeps the profiles, and the files of a run that failed.
  PointRunner(const Launcher& launcher, const proto::Study& study, const StudyFolder& folder)
      : launcher_(launcher), study_(study), folder_(folder) {}

  // Whether the point has a result, with a measurement if one is to be had here.
  bool IsDone(const SweepPoints& swept, const Point& point) const;

  // A point that is refused or does not fit has a result that says so. If a run fails, this throws
  // std::runtime_error, and leaves in `point` whatever was found before.
  void Run(const SweepPoints& swept, Point& point) const;

 private:
  // Run empties it.
  std::filesystem::path WorkFolder(const Point& point) const;
  bool CanMeasure(const SweepPoints& swept, const Point& point, int ranks) const;
  void Launch(const Point& point, int world_size, std::vector<std::string> arguments) const;
  proto::Cluster Profile(const Point& point, int devices) const;
  Forecast Simulate(const SweepPoints& swept, const Point& point, int ranks) const;
  Forecast SimulateOnFewestRanks(const SweepPoints& swept, const Point& point) const;
  proto::StepFigures Measure(const Point& point, const Forecast& forecast) const;

  const Launcher& launcher_;
  const proto::Study& study_;
  const StudyFolder& folder_;
};

}  // namespace deeppipe
