// What a job reports only if it is asked to: probes, raw gradients, a timeline and operations'
// times.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/timed_backend.h"
#include "train/report/probes.h"
#include "train/report/run_report.h"
#include "train/trainer.h"

namespace deeppipe {

// The constructor and the methods are collectives.
class Extras {
 public:
  Extras(Engine& engine, const TrainingInput& input, const TrainingRequest& request,
         const StartingPoint& start, const Trainer& trainer);

  const proto::ProbeOrigin& probe_origin() const { return probe_origin_; }
  bool has_probes() const { return probes_.has_value(); }

  // In the order in which a step calls them.
  void BeforeStep();
  void OnLastGradients(const Optimizer& optimizer) const;
  void AfterPipeline();
  void WriteProbes(RunReport& report);

  // The times are taken before the last evaluation adds to them, and printed after the last save.
  void TakeTimes();
  void Conclude(const std::optional<StepMetrics>& last) const;

 private:
  Engine& engine_;
  const TrainingRequest& request_;
  const Trainer& trainer_;
  int64_t probe_every_;
  proto::ProbeOrigin probe_origin_;
  std::optional<Probes> probes_;
  std::vector<Span> spans_;  // The last step's timeline, which an evaluation would overwrite.
  TimedBackend* timer_;      // Null unless the operations are timed.
  int steps_begun_ = 0;
  std::string times_;
};

}  // namespace deeppipe
