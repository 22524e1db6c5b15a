#include "train/training_run.h"

#include <chrono>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>

#include "data/piece_counts.h"
#include "model/section.h"
#include "runtime/error.h"
#include "runtime/timed_backend.h"
#include "train/checkpointer.h"
#include "train/export.h"
#include "train/growth.h"
#include "train/messages.h"
#include "train/probes.h"
#include "train/progress.h"
#include "train/rank_log.h"
#include "train/restore.h"
#include "train/run_folder.h"
#include "train/shared_folder.h"
#include "train/stall_watch.h"
#include "train/step_trace.h"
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
  proto::Progress LoadWeights(Checkpointer::Options& saving);
  void Step();
  Votes Vote() const;
  void CountSkips(const StepMetrics& metrics);
  void WatchForStall(const StepMetrics& metrics);
  void Save(bool in_background);
  void PrintOperationTimes() const;

  const Clock::time_point start_ = Clock::now();
  World& world_;
  const TrainingRequest& request_;
  const TrainingInput input_;
  const Session session_;
  const proto::TrainConfig& train_ = session_.config().train();
  TimedBackend* const timer_ = dynamic_cast<TimedBackend*>(&session_.backend());  // Or null.
  Optimizer optimizer_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<Validator> validator_;
  // Synthetic data has neither of these two.
  std::optional<double> baseline_;
  std::optional<StallWatch> stall_watch_;
  proto::ProbeOrigin probe_origin_;
  std::optional<Probes> probes_;
  std::unique_ptr<Checkpointer> checkpointer_;
  // The coordinator's.
  std::optional<MetricsFiles> metrics_files_;
  std::optional<AppendedFile> probes_file_;
  std::optional<ProgressLine> progress_line_;

  std::optional<double> valid_nll_;  // Of the last step.
  double best_valid_nll_ = std::numeric_limits<double>::infinity();
  int64_t first_step_ = 0;  // That this job starts after.
  int64_t saved_step_ = -1;
  Clock::time_point saved_at_ = start_;
  int skips_in_a_row_ = 0;
};

TrainingRun::TrainingRun(World& world, const TrainingRequest& request, RunFolder* folder)
    : world_(world),
      request_(request),
      input_(ReadTrainingInput(world, request)),
      session_(world, input_.config, input_.corpus.info, Purpose::kTraining,
               request.time_operations, request.cluster),
      optimizer_(session_) {
  Checkpointer::Options saving = {.run = request.out, .spm_model = input_.corpus.spm_model};
  const proto::Progress progress = LoadWeights(saving);
  trainer_ = std::make_unique<Trainer>(session_, optimizer_, input_.examples(), progress);
  if (train_.probe_every() > 0) {
    probes_.emplace(session_, *input_.corpus.train, progress.step(), probe_origin_);
  }
  saving.probe_origin = probe_origin_;
  checkpointer_ = std::make_unique<Checkpointer>(session_, optimizer_, std::move(saving));
  std::optional<PieceCounts> counts;
  if (!input_.corpus.spm_model.empty()) {
    world.Together([&] { counts.emplace(input_.examples(), session_.spec().vocabulary); },
                   "the pieces to be counted");
  }
  validator_ = std::make_unique<Validator>(session_, input_.corpus, counts ? &*counts : nullptr);
  if (counts) {
    baseline_ = counts->training_nll();
    stall_watch_.emplace(session_.config(), counts->training_nll(), progress.stall());
  }

  if (world.size() > 1 && train_.save()) {
    const std::string fault = FindUnsharedFolder(world, request.out);
    if (!fault.empty()) throw SharedError(fault + " for --out", true);
  }
  world.Together(
      [&] {
        if (folder == nullptr) return;
        folder->Claim(session_.config(), input_.resumes);
        metrics_files_.emplace(request.out, progress.step());
        if (probes_) probes_file_ = OpenStepLines(request.out / "probes.jsonl", progress.step());
        progress_line_.emplace();
      },
      "the run's folder");
  OpenRankLog(world, request.out);
  PrintLayout(session_);
  if (baseline_) Say(world, "baseline  piece counts alone give an nll of {:.4f}", *baseline_);
  if (trainer_->skipped_examples() > 0) {
    Warn(world, "skipping {} training pair(s) longer than train.microbatch_tokens={}",
         trainer_->skipped_examples(), train_.microbatch_tokens());
  }
  if (session_.device().is_gpu && train_.microbatch_tokens() < 1024) {
    Warn(world, "train.microbatch_tokens={} leaves most of a GPU idle; try 4096 or more",
         train_.microbatch_tokens());
  }
  if (input_.resumes) Say(world, "resuming after step {}", progress.step());
  if (progress.step() > trainer_->total_steps()) {
    Warn(world, "the run is already past train.steps={}, so nothing is left to do", train_.steps());
  }
}

proto::Progress TrainingRun::LoadWeights(Checkpointer::Options& saving) {
  proto::Progress progress;
  if (input_.resumes) {
    saving.damaged = LoadNewestWhole(world_, request_.out, [&](CheckpointReader& checkpoint) {
      LoadState(checkpoint, session_, optimizer_);
      progress = checkpoint.manifest().progress();
      probe_origin_ = checkpoint.manifest().probe_origin();
    });
    first_step_ = saved_step_ = progress.step();
    if (progress.has_best_valid_nll()) best_valid_nll_ = progress.best_valid_nll();
  } else if (train_.init_from().empty()) {
    session_.InitialiseWeights();
  } else {
    LoadNewestWhole(world_, train_.init_from(),
                    [&](CheckpointReader& checkpoint) { StartFrom(checkpoint, session_); });
  }
  return progress;
}

void TrainingRun::WatchForStall(const StepMetrics& metrics) {
  const std::optional<std::string> warning =
      stall_watch_->Observe(metrics, [&] { return validator_->SampleSourceGain(); });
  if (!warning) return;
  if (progress_line_) progress_line_->End();
  Warn(world_, "{}", *warning);
}

Votes TrainingRun::Vote() const {
  const bool stop = request_.stop_requested() ||
                    MinutesPassed(start_, session_.config().runtime().time_limit_minutes());
  return {.stop = stop ? 1 : 0,
          .save = MinutesPassed(saved_at_, train_.checkpoint_minutes()) ? 1 : 0,
          .shard_written = checkpointer_->shard_written() ? 1 : 0};
}

void TrainingRun::CountSkips(const StepMetrics& metrics) {
  skips_in_a_row_ = metrics.skipped ? skips_in_a_row_ + 1 : 0;
  if (!metrics.skipped) return;
  if (progress_line_) progress_line_->End();
  Warn(world_, "step {} is skipped: its gradient is not finite", metrics.step);
  if (skips_in_a_row_ < kMostSkipsInARow) return;
  // A save that is under way holds these same weights, so it is never finished.
  const bool since_resume = input_.resumes && metrics.step - skips_in_a_row_ == first_step_;
  const std::string cure =
      since_resume
          ? fmt::format(
                "The run resumed with these weights: move {} aside, to resume from the one before",
                CheckpointPath(request_.out, first_step_).string())
          : "The last good checkpoint is intact";
  throw SharedError(fmt::format("the gradient was not finite for {} steps in a row, starting from "
                                "{}. {}; lower optimizer.lr, or add optimizer.warmup_steps",
                                skips_in_a_row_, trainer_->FindFault(), cure),
                    false);
}

void TrainingRun::Step() {
  const bool last = trainer_->progress().step() + 1 == trainer_->total_steps();
  const auto export_gradients = [&] {
    if (last && !request_.gradients.empty()) {
      ExportGradients(session_, optimizer_, request_.gradients);
    }
  };
  StepMetrics metrics = trainer_->Step({[&] { return Vote(); }, export_gradients});
  if ((last || trainer_->votes().stop > 0) && !request_.trace.empty()) {
    WriteStepTrace(session_, trainer_->executor(), metrics, !request_.cluster.empty(),
                   request_.trace);
  }
  metrics.nll_baseline = baseline_;
  if (validator_->enabled() && (last || IsDue(metrics.step, train_.validate_every()))) {
    metrics.validation = validator_->Validate();
  }
  if (probes_ && IsDue(metrics.step, train_.probe_every())) {
    const std::string line = probes_->Line(metrics.step, trainer_->squares());
    if (probes_file_) probes_file_->Append(line + "\n");
  }
  LOG(INFO) << fmt::format("step {}: loss {:.4f}, busy for {:.3f} of {:.3f} s", metrics.step,
                           metrics.loss, metrics.busy_seconds[world_.rank()], metrics.step_seconds);
  valid_nll_ = metrics.validation ? std::optional(metrics.validation->nll) : std::nullopt;
  if (valid_nll_) best_valid_nll_ = std::fmin(best_valid_nll_, *valid_nll_);
  if (metrics_files_) metrics_files_->Append(metrics);
  if (progress_line_) progress_line_->Update(metrics, trainer_->total_steps());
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
  // A checkpoint must never be ahead of the metrics.
  if (metrics_files_) metrics_files_->Sync();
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
    const Votes& votes = trainer_->votes();
    if (finished() || votes.stop > 0) break;
    // Weights that give no finite gradient must not push good checkpoints out.
    if (skips_in_a_row_ > 0) continue;
    if (votes.shard_written == world_.size()) checkpointer_->Finish();
    const bool best = valid_nll_ == best_valid_nll_;
    if (votes.save > 0 || best || IsDue(progress.step(), train_.checkpoint_every())) Save(true);
  }
  if (skips_in_a_row_ > 0) checkpointer_->KeepAll();
  session_.transport().Finish();
  if (progress_line_) progress_line_->End();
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
