// Where a run's results go as it trains: the metrics, the probes and the progress line.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "parallel/comm/world.h"
#include "train/report/metrics.h"
#include "train/report/progress.h"

namespace deeppipe {

// Every rank has one, and only the coordinator's writes anything.
class RunReport {
 public:
  // The files lose their lines after `last_step`, which a resumed run writes again.
  RunReport(const World& world, const std::filesystem::path& run, int64_t last_step,
            bool has_probes);

  void AddStep(const StepMetrics& metrics, int64_t total_steps);
  // For stored weights: those that a run starts from, or of a step that had no time to validate.
  void AddValidation(int64_t step, const Validation& validation);
  void AddProbes(const std::string& line);
  void Warn(const std::string& warning);
  // Makes way for a message that is printed some other way.
  void EndProgressLine();
  // Puts the metrics on the disk, so that a checkpoint is never ahead of them.
  void Sync();

 private:
  const World& world_;
  std::optional<MetricsFiles> metrics_;
  std::optional<AppendedFile> probes_;
  ProgressLine progress_;
};

}  // namespace deeppipe
