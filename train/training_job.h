// One launch of `train`: it takes steps, validates, saves and reports, until the run ends or stops.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "data/piece_counts.h"
#include "store/run_folder.h"
#include "train/patience.h"
#include "train/report/probes.h"
#include "train/report/run_report.h"
#include "train/saving/checkpointer.h"
#include "train/saving/spike_watch.h"
#include "train/stall_watch.h"
#include "train/trainer.h"
#include "train/training_input.h"
#include "train/validator.h"

namespace deeppipe {

// The constructor and the public methods are collectives.
class TrainingJob {
 public:
  // Builds the model and loads its weights. It changes nothing in the run's folder.
  TrainingJob(World& world, const TrainingRequest& request, const StartingPoint& start);

  // Only the coordinator has the `folder`. `damaged` are the checkpoints that were passed over.
  TrainingOutcome Run(const RunFolder* folder, std::span<const std::filesystem::path> damaged);

 private:
  using Clock = std::chrono::steady_clock;

  proto::Progress LoadWeights(const StartingPoint& start);
  void Open(const RunFolder* folder, std::span<const std::filesystem::path> damaged);
  void Introduce();
  bool StopRequested() const;
  bool Finished() const {
    return trainer_->progress().step() >= trainer_->total_steps() || patience_->exhausted();
  }
  void ExplainEnd() const;
  // What a checkpoint keeps of a validation.
  proto::Progress Record(const Validation& validation) const;

  // Runs an evaluation. If a stop or a damaged corpus ends it early, the job saves and stops.
  void Evaluate(FunctionRef<void()> evaluation);
  void PayOwedValidation();
  void Step();
  void WatchForStall();
  void CountSkips();
  void WriteProbes();
  void Save(bool in_background);
  [[noreturn]] void RefuseWeights();
  void JudgeLastLoss();
  void SaveLastStep();
  void Conclude();

  const Clock::time_point start_ = Clock::now();
  World& world_;
  const TrainingRequest& request_;
  const TrainingInput input_;
  const proto::TrainConfig& train_ = input_.config.train();
  Engine engine_;
  const proto::Config stored_config_;
  Weights& weights_ = engine_.stages().weights();
  Optimizer optimizer_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<Validator> validator_;
  // Synthetic data has neither of these two.
  std::optional<PieceCounts> counts_;
  std::optional<StallWatch> stall_watch_;
  SpikeWatch spike_watch_;
  const Yardstick yardstick_ = {input_.corpus.valid_fingerprint, train_.best_by()};
  std::optional<Patience> patience_;
  proto::ProbeOrigin probe_origin_;
  std::optional<Probes> probes_;
  std::optional<Checkpointer> checkpointer_;
  std::optional<RunReport> report_;

  std::vector<KeyChange> changed_keys_;  // Until the first step reports them.
  std::optional<StepMetrics> metrics_;   // Of this job's last step.
  std::vector<Span> spans_;              // Its timeline, which an evaluation would overwrite.
  int64_t first_step_ = 0;               // This job starts after this step.
  int64_t saved_step_ = -1;
  Clock::time_point saved_at_ = start_;
  int skips_in_a_row_ = 0;
  bool stopping_ = false;
  bool owes_validation_ = false;
  std::string fault_;  // If set, the job fails with this once it has saved.
};

}  // namespace deeppipe
