#include "train/training_run.h"

#include <chrono>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>

#include "data/piece_counts.h"
#include "engine/loading.h"
#include "engine/messages.h"
#include "runtime/error.h"
#include "runtime/timed_backend.h"
#include "store/run_folder.h"
#include "store/stored_config.h"
#include "train/growth.h"
#include "train/report/gradient_export.h"
#include "train/report/layer_gradients.h"
#include "train/report/layout_summary.h"
#include "train/report/probes.h"
#include "train/report/rank_log.h"
#include "train/report/run_report.h"
#include "train/report/step_trace.h"
#include "train/saving/checkpointer.h"
#include "train/saving/restore.h"
#include "train/saving/shared_folder.h"
#include "train/stall_watch.h"
#include "train/trainer.h"
#include "train/training_input.h"
#include "train/validator.h"

namespace deeppipe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkipsInARow = 5;

bool MinutesPassed(Clock::time_point since, double minutes) {
  return minutes > 0 && Clock::now() - since >= std::chrono::duration<double>(60 * minutes);
}

bool IsDue(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

class TrainingRun {
 public:
  TrainingRun(World& world, const TrainingRequest& request, RunFolder* folder);
  TrainingOutcome Run();

 private:
  proto::Progress LoadWeights(std::vector<std::filesystem::path>& damaged);
  void Introduce();
  void Step();
  ControlFlags OwnFlags() const;
  void CountSkips(const StepMetrics& metrics);
  void WatchForStall(const StepMetrics& metrics);
  void Save(bool in_background);
  void PrintOperationTimes() const;

  const Clock::time_point start_ = Clock::now();
  World& world_;
  const TrainingRequest& request_;
  const TrainingInput input_;
  Engine engine_;
  Weights& weights_ = engine_.stages().weights();
  const proto::TrainConfig& train_ = input_.config.train();
  TimedBackend* const timer_ = dynamic_cast<TimedBackend*>(&engine_.rank().backend);  // Or null.
  Optimizer optimizer_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<Validator> validator_;
  // Synthetic data has neither of these two.
  std::optional<double> baseline_;
  std::optional<StallWatch> stall_watch_;
  proto::ProbeOrigin probe_origin_;
  std::optional<Probes> probes_;
  std::unique_ptr<Checkpointer> checkpointer_;
  std::optional<RunReport> report_;

  std::optional<double> valid_nll_;  // Of the last step.
  double best_valid_nll_ = std::numeric_limits<double>::infinity();
  int64_t first_step_ = 0;  // This job starts after this step.
  int64_t saved_step_ = -1;
  Clock::time_point saved_at_ = start_;
  int skips_in_a_row_ = 0;
};

TrainingRun::TrainingRun(World& world, const TrainingRequest& request, RunFolder* folder)
    : world_(world),
      request_(request),
      input_(ReadTrainingInput(world, request)),
      engine_(world, input_.config, input_.corpus.info,
              {Purpose::kTraining, request.time_operations, request.cluster}),
      optimizer_(engine_.rank(), weights_, input_.config.optimizer(),
                 {engine_.job().plan, engine_.forward_plan()}) {
  Checkpointer::Options saving = {.run = request.out};
  const proto::Progress progress = LoadWeights(saving.damaged);
  trainer_ =
      std::make_unique<Trainer>(engine_, input_.config, optimizer_, input_.examples(), progress);
  if (train_.probe_every() > 0) {
    probes_.emplace(engine_, *input_.corpus.train, progress.step(), probe_origin_);
  }
  const proto::Config stored_config = ConfigToStore(input_.config, engine_.spec());
  *saving.manifest.mutable_config() = stored_config;
  *saving.manifest.mutable_corpus() = input_.corpus.info;
  saving.manifest.set_spm_model(input_.corpus.spm_model);
  *saving.manifest.mutable_probe_origin() = probe_origin_;
  if (!engine_.device().is_gpu) saving.spare_bytes = engine_.SpareBytes();
  checkpointer_ =
      std::make_unique<Checkpointer>(engine_.rank(), weights_, optimizer_, std::move(saving));
  std::optional<PieceCounts> counts;
  if (!input_.corpus.spm_model.empty()) {
    world.Together([&] { counts.emplace(input_.examples(), engine_.spec().vocabulary); },
                   "the pieces to be counted");
  }
  validator_ =
      std::make_unique<Validator>(engine_, train_, input_.corpus, counts ? &*counts : nullptr);
  if (counts) {
    baseline_ = counts->training_nll();
    stall_watch_.emplace(input_.config, counts->training_nll(), progress.stall());
  }

  if (world.size() > 1 && train_.save()) {
    const std::string fault = FindUnsharedFolder(world, request.out);
    if (!fault.empty()) throw SharedError(fault + " for --out", true);
  }
  world.Together(
      [&] {
        if (folder != nullptr) folder->Claim(stored_config, input_.resumes);
        report_.emplace(world, request.out, progress.step(), probes_.has_value());
      },
      "the run's folder");
  OpenRankLog(world, request.out);
  Introduce();
}

void TrainingRun::Introduce() {
  const proto::Progress& progress = trainer_->progress();
  PrintLayout(engine_, input_.config);
  if (baseline_) Say(world_, "baseline  piece counts alone give an nll of {:.4f}", *baseline_);
  if (trainer_->skipped_examples() > 0) {
    Warn(world_, "skipping {} training pair(s) longer than train.microbatch_tokens={}",
         trainer_->skipped_examples(), train_.microbatch_tokens());
  }
  if (engine_.device().is_gpu && train_.microbatch_tokens() < 1024) {
    Warn(world_, "train.microbatch_tokens={} leaves most of a GPU idle; try 4096 or more",
         train_.microbatch_tokens());
  }
  if (input_.resumes) Say(world_, "resuming after step {}", progress.step());
  if (progress.step() > trainer_->total_steps()) {
    Warn(world_, "the run is already past train.steps={}, so nothing is left to do",
         train_.steps());
  }
}

proto::Progress TrainingRun::LoadWeights(std::vector<std::filesystem::path>& damaged) {
  proto::Progress progress;
  if (input_.resumes) {
    damaged = LoadNewestWhole(world_, request_.out, [&](CheckpointReader& checkpoint) {
      LoadState(checkpoint, engine_.rank().backend, weights_, optimizer_);
      progress = checkpoint.manifest().progress();
      probe_origin_ = checkpoint.manifest().probe_origin();
    });
    first_step_ = saved_step_ = progress.step();
    if (progress.has_best_valid_nll()) best_valid_nll_ = progress.best_valid_nll();
  } else if (train_.init_from().empty()) {
    // One thread would be slow to fill a GPU.
    weights_.Initialise(train_.seed(), engine_.device().is_gpu ? 64 : 1);
  } else {
    LoadNewestWhole(world_, train_.init_from(), [&](CheckpointReader& checkpoint) {
      StartFrom(checkpoint, engine_.spec().depth, train_.seed(), weights_);
    });
  }
  return progress;
}

void TrainingRun::WatchForStall(const StepMetrics& metrics) {
  const auto sample_source_gain = [&] { return validator_->SampleSourceGain(); };
  if (const auto warning = stall_watch_->Observe(metrics, sample_source_gain))
    report_->Warn(*warning);
}

ControlFlags TrainingRun::OwnFlags() const {
  const bool stop = request_.stop_requested() ||
                    MinutesPassed(start_, input_.config.runtime().time_limit_minutes());
  return {.stop = stop ? 1 : 0,
          .save = MinutesPassed(saved_at_, train_.checkpoint_minutes()) ? 1 : 0,
          .file_written = checkpointer_->file_written() ? 1 : 0};
}

void TrainingRun::CountSkips(const StepMetrics& metrics) {
  skips_in_a_row_ = metrics.skipped ? skips_in_a_row_ + 1 : 0;
  if (!metrics.skipped) return;
  report_->Warn(fmt::format("step {} is skipped: its gradient is not finite", metrics.step));
  if (skips_in_a_row_ < kMostSkipsInARow) return;
  // A save that is under way holds these same weights, so it is never finished.
  const bool since_resume = input_.resumes && metrics.step - skips_in_a_row_ == first_step_;
  const std::string cure =
      since_resume
          ? fmt::format(
                "The run resumed with these weights: move {} aside, to resume from the one before",
                CheckpointPath(request_.out, first_step_).string())
          : "The last good checkpoint is intact";
  const std::string fault =
      FirstAtFault(engine_, trainer_->last_feed(), trainer_->bad_microbatch(), trainer_->squares());
  throw SharedError(fmt::format("the gradient was not finite for {} steps in a row, starting from "
                                "{}. {}; lower optimizer.lr, or add optimizer.warmup_steps",
                                skips_in_a_row_, fault, cure),
                    false);
}

void TrainingRun::Step() {
  const bool last = trainer_->progress().step() + 1 == trainer_->total_steps();
  const auto export_gradients = [&] {
    if (last && !request_.gradients.empty()) {
      ExportGradients(engine_.rank(), engine_.spec(), weights_, optimizer_.owned(),
                      request_.gradients);
    }
  };
  StepMetrics metrics = trainer_->Step({[&] { return OwnFlags(); }, export_gradients});
  if ((last || trainer_->flags().stop > 0) && !request_.trace.empty()) {
    WriteStepTrace(engine_.rank(), engine_.job(), trainer_->executor(), metrics,
                   !request_.cluster.empty(), request_.trace);
  }
  metrics.nll_baseline = baseline_;
  if (validator_->enabled() && (last || IsDue(metrics.step, train_.validate_every()))) {
    metrics.validation = validator_->Validate();
  }
  if (probes_ && IsDue(metrics.step, train_.probe_every())) {
    report_->AddProbes(probes_->Line(metrics.step, trainer_->squares()));
  }
  valid_nll_ = metrics.validation ? std::optional(metrics.validation->nll) : std::nullopt;
  if (valid_nll_) best_valid_nll_ = std::fmin(best_valid_nll_, *valid_nll_);
  report_->AddStep(metrics, trainer_->total_steps());
  if (stall_watch_) WatchForStall(metrics);
  CountSkips(metrics);
}

void TrainingRun::Save(bool in_background) {
  proto::Progress progress = trainer_->progress();
  if (!train_.save() || progress.step() == saved_step_) return;
  progress.clear_valid_nll();
  if (valid_nll_) progress.set_valid_nll(*valid_nll_);
  progress.set_best_valid_nll(best_valid_nll_);
  if (stall_watch_) *progress.mutable_stall() = stall_watch_->state();
  report_->Sync();
  checkpointer_->Begin(progress, in_background);
  saved_step_ = progress.step();
  saved_at_ = Clock::now();
}

void TrainingRun::PrintOperationTimes() const {
  constexpr std::string_view kWhat = "the operations' times";
  std::string table;
  world_.Together([&] { table = timer_->Report(); }, kWhat);
  const std::vector<std::string> tables = world_.AllGather(table, kWhat);
  for (int rank = 0; rank < world_.size() && world_.is_coordinator(); ++rank) {
    fmt::print("Rank {}\n{}\n", rank, tables[rank]);
  }
}

TrainingOutcome TrainingRun::Run() {
  const proto::Progress& progress = trainer_->progress();
  const auto finished = [&] { return progress.step() >= trainer_->total_steps(); };
  while (!finished()) {
    // The first step touches its memory for the first time, so it counts only if it is alone.
    if (timer_ != nullptr && progress.step() <= first_step_ + 1) timer_->Reset();
    Step();
    const ControlFlags& flags = trainer_->flags();
    if (finished() || flags.stop > 0) break;
    // Weights that give no finite gradient must not push good checkpoints out.
    if (skips_in_a_row_ > 0) continue;
    if (flags.file_written == world_.size()) checkpointer_->Finish();
    const bool best = valid_nll_ == best_valid_nll_;
    if (flags.save > 0 || best || IsDue(progress.step(), train_.checkpoint_every())) Save(true);
  }
  if (skips_in_a_row_ > 0) checkpointer_->KeepAll();
  engine_.rank().transport.Finish();
  report_->EndProgressLine();
  Save(false);
  checkpointer_->Finish();
  Say(world_, "{} at step {}{}", finished() ? "finished" : "stopped", progress.step(),
      train_.save() ? ", saved in " + CheckpointPath(request_.out, progress.step()).string() : "");
  if (timer_ != nullptr) PrintOperationTimes();
  return finished() ? TrainingOutcome::kFinished : TrainingOutcome::kStopped;
}

}  // namespace

TrainingOutcome RunTraining(World& world, const TrainingRequest& request) {
  std::optional<RunFolder> folder;
  world.Together(
      [&] {
        if (world.is_coordinator()) folder.emplace(request.out);
      },
      "the run's folder");
  return TrainingRun(world, request, folder ? &*folder : nullptr).Run();
}

}  // namespace deeppipe
