#include "train/training_job.h"

#include <cmath>
#include <utility>

#include "engine/loading.h"
#include "engine/messages.h"
#include "model/description.h"
#include "runtime/error.h"
#include "runtime/timed_backend.h"
#include "train/growth.h"
#include "train/report/gradient_export.h"
#include "train/report/layer_gradients.h"
#include "train/report/layout_summary.h"
#include "train/report/rank_log.h"
#include "train/report/step_trace.h"
#include "train/saving/restore.h"
#include "train/saving/shared_folder.h"

namespace deeppipe {
namespace {

constexpr int kMostSkipsInARow = 5;
constexpr std::string_view kTimes = "the operations' times";
constexpr std::string_view kDivergenceCure = "lower optimizer.lr, or add optimizer.warmup_steps";

bool MinutesPassed(std::chrono::steady_clock::time_point since, double minutes) {
  return minutes > 0 &&
         std::chrono::steady_clock::now() - since >= std::chrono::duration<double>(60 * minutes);
}

bool IsDue(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

void RequireRoom(const std::filesystem::path& run, const ModelSpec& spec) {
  const int64_t bytes = CountParameters(spec) * std::ssize(kFields) * kFloatBytes;
  std::error_code absent;
  if (HasRoom(is_directory(run / "checkpoints", absent) ? run / "checkpoints" : run, bytes)) return;
  throw UserError(
      "{} has no room for a checkpoint, which takes {}; make room on its disk, or choose another "
      "--out",
      run.string(), FormatBytes(bytes));
}

void PrintByRank(World& world, const std::string& table) {
  const std::vector<std::string> tables = world.Gather(table, kTimes);
  for (int rank = 0; rank < world.size() && world.is_coordinator(); ++rank) {
    fmt::print("Rank {}\n{}\n", rank, tables[rank]);
  }
}

}  // namespace

TrainingJob::TrainingJob(World& world, const TrainingRequest& request, const StartingPoint& start)
    : world_(world),
      request_(request),
      input_(ReadTrainingInput(world, request, start)),
      engine_(world, input_.config, input_.corpus.info,
              {Purpose::kTraining, request.time_operations, request.cluster,
               LongestValidated(input_.config, input_.corpus), &input_.corpus}),
      stored_config_(ConfigToStore(input_.config, engine_.spec())),
      optimizer_(engine_.rank(), weights_, input_.config.optimizer(), engine_.job().plan) {
  const proto::Progress progress = LoadWeights(start);
  trainer_ = std::make_unique<Trainer>(engine_, input_, optimizer_, progress);
  spike_watch_ = SpikeWatch(progress.sound_loss());
  if (train_.probe_every() > 0) {
    probes_.emplace(engine_, *input_.corpus.train, progress.step(), probe_origin_);
  }
  if (!input_.corpus.synthetic()) {
    world.Together([&] { counts_.emplace(input_.examples(), engine_.spec().vocabulary); },
                   "the pieces to be counted");
  }
  if (counts_) stall_watch_.emplace(input_.config, counts_->training_nll(), progress.stall());
  validator_ = std::make_unique<Validator>(engine_, input_.config, input_.corpus,
                                           counts_ ? &*counts_ : nullptr,
                                           [this] { return StopRequested(); });
  patience_.emplace(validator_->enabled() ? train_.patience() : 0, yardstick_, progress.patience());
  owes_validation_ = progress.owes_validation() && validator_->enabled();
  // An imported model has no keys of training that could change.
  if (input_.resumed && input_.resumed->train().has_seed()) {
    changed_keys_ = ChangedKeys(*input_.resumed, stored_config_);
  }
}

proto::Progress TrainingJob::LoadWeights(const StartingPoint& start) {
  if (start.stored == nullptr) {
    // One thread would be slow to fill a GPU.
    weights_.Initialise(train_.seed(), engine_.device().is_gpu ? 64 : 1);
    return {};
  }
  CheckpointReader& checkpoint = start.stored->reader();
  if (!start.resumes) {
    ReadTogether(world_, [&] { StartFrom(checkpoint, engine_.spec(), train_.seed(), weights_); });
    return {};
  }
  ReadTogether(world_,
               [&] { LoadState(checkpoint, engine_.rank().backend, weights_, optimizer_); });
  probe_origin_ = checkpoint.manifest().probe_origin();
  first_step_ = saved_step_ = checkpoint.manifest().progress().step();
  return checkpoint.manifest().progress();
}

// A job that takes no step leaves the run's record as it is.
void TrainingJob::Open(const RunFolder* folder, std::span<const std::filesystem::path> damaged) {
  const bool trains = !Finished() || !input_.resumed;
  if (world_.size() > 1 && train_.save()) {
    const std::string fault = FindUnsharedFolder(world_, request_.out);
    if (!fault.empty()) throw SharedError(fault + " for --out", true);
  }
  world_.Together(
      [&] {
        if (folder != nullptr) {
          folder->Tidy(damaged);
          if (trains && train_.save()) RequireRoom(request_.out, engine_.spec());
          if (trains) folder->StoreConfig(stored_config_);
        }
        if (trains || owes_validation_)
          report_.emplace(world_, request_.out, first_step_, probes_.has_value());
      },
      "the run's folder");
  OpenRankLog(world_, request_.out);

  Checkpointer::Options saving = {.run = request_.out, .yardstick = yardstick_};
  *saving.manifest.mutable_config() = stored_config_;
  *saving.manifest.mutable_corpus() = input_.corpus.info;
  saving.manifest.set_spm_model(input_.corpus.spm_model);
  *saving.manifest.mutable_kept_files() = input_.kept_files;
  *saving.manifest.mutable_probe_origin() = probe_origin_;
  if (!engine_.device().is_gpu) saving.spare_bytes = engine_.SpareBytes();
  checkpointer_.emplace(engine_.rank(), weights_, optimizer_, std::move(saving));
}

void TrainingJob::Introduce() {
  PrintLayout(engine_, input_.config);
  if (!engine_.advice().empty()) Say(world_, "faster    {}", engine_.advice());
  if (counts_)
    Say(world_, "baseline  piece counts alone give an nll of {:.4f}", counts_->training_nll());
  if (const int64_t skipped = trainer_->skipped_examples(); skipped > 0) {
    Warn(world_,
         "skipping {} training pair(s), or {:.3g}% of them, that are longer than "
         "train.microbatch_tokens={}",
         skipped,
         100.0 * static_cast<double>(skipped) / static_cast<double>(input_.examples().size()),
         train_.microbatch_tokens());
  }
  if (engine_.device().is_gpu && train_.microbatch_tokens() < 1024) {
    Warn(world_, "train.microbatch_tokens={} leaves most of a GPU idle; try 4096 or more",
         train_.microbatch_tokens());
  }
  if (train_.patience() > 0 && !validator_->enabled()) {
    Warn(world_, "train.patience cannot end this run, which does not validate");
  }
  if (!input_.resumed) return;
  Say(world_, "resuming after step {}", first_step_);
  if (Finished()) {
    const char* length = train_.has_epochs() ? "epochs" : "steps";
    Warn(world_,
         "the run has already reached its end, so nothing is trained and no key changes; raise "
         "train.{} to go on",
         patience_->exhausted() ? "patience" : length);
    return;
  }
  for (const KeyChange& change : changed_keys_) {
    Say(world_, "{} changes from {} to {} at step {}", change.key, change.before, change.after,
        first_step_ + 1);
  }
  if (const proto::RateRamp& ramp = trainer_->progress().ramp();
      ramp.step() + ramp.steps() > first_step_) {
    Say(world_, "the schedule has moved, so the rate ramps to its new curve by step {}",
        ramp.step() + ramp.steps());
  }
}

bool TrainingJob::StopRequested() const {
  return request_.stop_requested() ||
         MinutesPassed(start_, input_.config.runtime().time_limit_minutes());
}

void TrainingJob::Evaluate(FunctionRef<void()> evaluation) {
  try {
    if (!stopping_) evaluation();
  } catch (const EvaluationStopped&) {
    stopping_ = true;
  } catch (const SharedError& error) {
    stopping_ = true;
    fault_ = error.what();
  }
}

proto::Progress TrainingJob::Record(const Validation& validation) const {
  proto::Progress record;
  record.set_valid_nll(validation.nll);
  if (const auto chrf = validation.chrf()) record.set_valid_chrf(*chrf);
  if (const auto bleu = validation.bleu()) record.set_valid_bleu(*bleu);
  record.set_valid_fingerprint(yardstick_.valid_fingerprint);
  record.set_best_by(yardstick_.best_by);
  *record.mutable_patience() = patience_->state();
  return record;
}

void TrainingJob::PayOwedValidation() {
  std::optional<Validation> validation;
  Evaluate([&] { validation = validator_->Validate(); });
  if (!validation) return;
  report_->AddValidation(first_step_, *validation);
  patience_->Observe(Record(*validation));
  checkpointer_->AddValidation(Record(*validation));
  owes_validation_ = false;
}

void TrainingJob::Step() {
  const int64_t step = trainer_->progress().step() + 1;
  const bool last = step == trainer_->total_steps();
  const auto own_flags = [&] {
    return ControlFlags{.stop = StopRequested() ? 1 : 0,
                        .save = MinutesPassed(saved_at_, train_.checkpoint_minutes()) ? 1 : 0,
                        .file_written = checkpointer_->file_written() ? 1 : 0};
  };
  const auto export_gradients = [&] {
    if (!last || request_.gradients.empty()) return;
    ExportGradients(engine_.rank(), engine_.spec(), weights_, optimizer_.owned(),
                    request_.gradients);
  };
  StepMetrics& metrics = metrics_.emplace(trainer_->Step({own_flags, export_gradients}));
  stopping_ = trainer_->flags().stop > 0;
  if (!request_.trace.empty()) spans_ = trainer_->executor().Spans();
  spike_watch_.Observe(step - 1, metrics.nll);
  if (!metrics.skipped) checkpointer_->Trust(step - 1, spike_watch_.state().step());
  if (counts_) metrics.nll_baseline = counts_->training_nll();
  metrics.changed_keys = std::exchange(changed_keys_, {});
  const bool validates = validator_->enabled() && (last || IsDue(step, train_.validate_every()));
  if (validates) Evaluate([&] { metrics.validation = validator_->Validate(); });
  owes_validation_ = validates && !metrics.validation;
  if (metrics.validation) patience_->Observe(Record(*metrics.validation));
  report_->AddStep(metrics, trainer_->total_steps());
  if (stall_watch_) WatchForStall();
  CountSkips();
}

void TrainingJob::WatchForStall() {
  const auto sample_source_gain = [&] {
    std::optional<double> gain;
    Evaluate([&] { gain = validator_->SampleSourceGain(); });
    return gain;
  };
  if (const auto warning = stall_watch_->Observe(*metrics_, sample_source_gain))
    report_->Warn(*warning);
}

void TrainingJob::CountSkips() {
  skips_in_a_row_ = metrics_->skipped ? skips_in_a_row_ + 1 : 0;
  if (!metrics_->skipped) return;
  report_->Warn(fmt::format("step {} is skipped: its gradient is not finite", metrics_->step));
  if (skips_in_a_row_ < kMostSkipsInARow) return;
  checkpointer_->Withdraw();
  const bool since_resume = input_.resumed && metrics_->step - skips_in_a_row_ == first_step_;
  const std::string checkpoints =
      since_resume
          ? fmt::format(
                "The run resumed with these weights: move {} aside, to resume from the one before",
                CheckpointPath(request_.out, first_step_).string())
          : "The last good checkpoint is intact";
  const std::string fault =
      FirstAtFault(engine_, trainer_->last_feed(), trainer_->bad_microbatch(), trainer_->squares());
  throw SharedError(
      fmt::format("the gradient was not finite for {} steps in a row, starting from {}. {}; {}",
                  skips_in_a_row_, fault, checkpoints, kDivergenceCure),
      false);
}

void TrainingJob::WriteProbes() {
  if (!probes_ || !IsDue(metrics_->step, train_.probe_every())) return;
  report_->AddProbes(probes_->Line(metrics_->step, trainer_->squares()));
}

void TrainingJob::Save(bool in_background) {
  proto::Progress progress = trainer_->progress();
  if (!train_.save() || progress.step() == saved_step_) return;
  // Where only the clock sets a period, its checkpoints are the periodic ones.
  const bool by_clock = train_.checkpoint_every() == 0 && trainer_->flags().save > 0;
  progress.set_periodic(Finished() || by_clock ||
                        IsDue(progress.step(), train_.checkpoint_every()));
  progress.clear_valid_nll();
  progress.clear_valid_chrf();
  progress.clear_valid_bleu();
  progress.clear_valid_fingerprint();
  if (metrics_ && metrics_->validation) progress.MergeFrom(Record(*metrics_->validation));
  *progress.mutable_patience() = patience_->state();
  progress.set_owes_validation(owes_validation_);
  if (stall_watch_) *progress.mutable_stall() = stall_watch_->state();
  *progress.mutable_sound_loss() = spike_watch_.state();
  report_->Sync();
  checkpointer_->Begin(progress, in_background);
  saved_step_ = progress.step();
  saved_at_ = Clock::now();
}

void TrainingJob::RefuseWeights() {
  checkpointer_->Withdraw();
  throw SharedError(fmt::format("the loss is not finite after step {}, so that step is not kept. "
                                "The last good checkpoint is intact; {}",
                                metrics_->step, kDivergenceCure),
                    false);
}

void TrainingJob::JudgeLastLoss() {
  const std::optional<double> nll = validator_->SampleTrainingNll();
  if (!nll) return;
  spike_watch_.Observe(metrics_->step, *nll);
  const proto::SoundLoss& sound = spike_watch_.state();
  if (sound.step() == metrics_->step || !sound.has_nll()) return;
  Warn(world_,
       "the loss jumped after step {}, from {:.2f}, and is now {:.2f}. The newest checkpoint up to "
       "that step is kept; {}",
       sound.step(), sound.nll(), *nll, kDivergenceCure);
}

// No further step will show whether these weights work, so an evaluation does. Unless validation
// already has, that comes after the save, which cannot wait.
void TrainingJob::SaveLastStep() {
  const bool validated = metrics_ && metrics_->validation;
  if (validated && !std::isfinite(metrics_->validation->nll)) RefuseWeights();
  Save(false);
  checkpointer_->Finish();
  if (!metrics_ || !train_.save()) return;
  if (!validated && !validator_->WeightsWork()) RefuseWeights();
  JudgeLastLoss();
  if (skips_in_a_row_ == 0) checkpointer_->Trust(metrics_->step, spike_watch_.state().step());
}

void TrainingJob::ExplainEnd() const {
  const int64_t step = trainer_->progress().step();
  if (patience_->exhausted()) {
    Say(world_, "train.patience has run out: the last {} validation(s) gave no new best {}",
        patience_->state().validations_since(), train_.best_by());
  }
  Say(world_, "{} at step {}{}", Finished() && !owes_validation_ ? "finished" : "stopped", step,
      train_.save() ? ", saved in " + CheckpointPath(request_.out, step).string() : "");
  const std::optional<proto::Progress>& best = checkpointer_->best();
  if (!best || best->step() == step) return;
  std::string figures = fmt::format("a validation loss of {:.4f}", best->valid_nll());
  if (best->has_valid_chrf()) figures += fmt::format(", chrF {:.2f}", best->valid_chrf());
  if (best->has_valid_bleu()) figures += fmt::format(", BLEU {:.2f}", best->valid_bleu());
  Say(world_, "the best checkpoint is {}, with {}; --checkpoint=best takes it",
      CheckpointPath(request_.out, best->step()).string(), figures);
}

void TrainingJob::Conclude() {
  if (metrics_ && !request_.trace.empty()) {
    WriteStepTrace(engine_.rank(), engine_.job(), spans_, *metrics_, !request_.cluster.empty(),
                   request_.trace);
  }
  if (metrics_) WriteProbes();
  ExplainEnd();
  if (fault_.empty() && !Finished()) fault_ = trainer_->data_fault();
  world_.Together(
      [&] {
        if (!fault_.empty()) throw std::runtime_error(fault_);
      },
      "the job's end");
}

TrainingOutcome TrainingJob::Run(const RunFolder* folder,
                                 std::span<const std::filesystem::path> damaged) {
  Open(folder, damaged);
  Introduce();
  if (owes_validation_) PayOwedValidation();
  auto* const timer = dynamic_cast<TimedBackend*>(&engine_.rank().backend);
  while (!Finished() && !stopping_) {
    // The first step touches its memory for the first time, so it counts only if it is alone.
    if (timer != nullptr && trainer_->progress().step() <= first_step_ + 1) timer->Reset();
    Step();
    if (Finished() || stopping_) break;
    // A save stays unfinished until a later step has shown that its weights give a gradient.
    if (skips_in_a_row_ == 0) {
      const ControlFlags& flags = trainer_->flags();
      if (flags.file_written == world_.size()) checkpointer_->Finish();
      const bool best =
          metrics_->validation && checkpointer_->WouldBeBest(Record(*metrics_->validation));
      if (flags.save > 0 || best || IsDue(metrics_->step, train_.checkpoint_every())) Save(true);
    }
    WriteProbes();
  }
  engine_.rank().transport.Finish();
  if (report_) report_->EndProgressLine();
  // The table is taken before the last evaluation adds to it, and printed after the save.
  std::string times;
  if (timer != nullptr) world_.Together([&] { times = timer->Report(); }, kTimes);
  SaveLastStep();
  if (timer != nullptr) PrintByRank(world_, times);
  Conclude();
  return Finished() && !owes_validation_ ? TrainingOutcome::kFinished : TrainingOutcome::kStopped;
}

}  // namespace deeppipe
