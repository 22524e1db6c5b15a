#include "train/training_job.h"

#include <cmath>
#include <stdexcept>
#include <utility>

#include "engine/messages.h"
#include "train/report/introduction.h"
#include "train/report/layer_gradients.h"
#include "train/report/rank_log.h"
#include "train/starting_weights.h"

namespace deeppipe {

TrainingJob::TrainingJob(World& world, const TrainingRequest& request, const StartingPoint& start)
    : world_(world),
      stopping_(request.stop_requested, request.config.runtime().time_limit_minutes()),
      input_(ReadTrainingInput(world, request, start)),
      engine_(world, input_.config, input_.corpus.info,
              {Purpose::kTraining, request.time_operations, request.cluster,
               LongestValidated(input_.config, input_.corpus), &input_.corpus}),
      optimizer_(engine_, input_.config.optimizer()),
      trainer_(engine_, input_, optimizer_,
               LoadStartingWeights(engine_, optimizer_, start, input_.config.train())),
      extras_(engine_, input_, request, start, trainer_),
      validations_(engine_, input_, trainer_.progress(), stopping_),
      health_(input_, trainer_.progress(), validations_.validator(), stopping_),
      saves_(input_.config.train(), start.resumes ? step() : -1) {}

// A job that takes no step leaves the run's record as it is.
std::vector<KeyChange> TrainingJob::Open(const Opening& opening) {
  const bool trains = !Finished() || !input_.resumed;
  Checkpointer::Options saving = {opening.run, ManifestOf(input_, engine_.spec()),
                                  validations_.yardstick()};
  *saving.manifest.mutable_probe_origin() = extras_.probe_origin();
  if (!engine_.device().is_gpu) saving.spare_bytes = engine_.SpareBytes();
  std::vector<KeyChange> changes;
  if (input_.resumed && !input_.resumes_import)
    changes = ChangedKeys(*input_.resumed, saving.manifest.config());

  OpenRun(engine_, opening, saving.manifest.config(), trains);
  world_.Together(
      [&] {
        if (trains || validations_.owed())
          report_.emplace(world_, opening.run, step(), extras_.has_probes());
      },
      "the run's folder");
  OpenRankLog(world_, opening.run);
  checkpointer_.emplace(engine_.rank(), engine_.stages().weights(), optimizer_, std::move(saving));

  Introduce(engine_, input_, trainer_);
  if (input_.resumed) Say(world_, "resuming after step {}", step());
  if (trains) {
    DescribeChanges(world_, trainer_.progress(), changes);
    return changes;
  }
  const char* length = input_.config.train().has_epochs() ? "epochs" : "steps";
  Warn(world_,
       "the run has already reached its end, so nothing is trained and no key changes; raise "
       "train.{} to go on",
       validations_.patience().exhausted() ? "patience" : length);
  return {};
}

void TrainingJob::ValidateStoredWeights() {
  if (const std::optional<Validation> validation = validations_.PayOwed()) {
    report_->AddValidation(step(), *validation);
    checkpointer_->AddValidation(validations_.Record(*validation));
  }
  const bool stored = input_.resumes_import || !input_.config.train().init_from().empty();
  if (!stored || step() > 0 || Finished()) return;
  if (const std::optional<Validation> validation = validations_.BeforeFirstStep()) {
    report_->AddValidation(0, *validation);
    initial_valid_nll_ = validation->nll;
  }
}

StepMetrics TrainingJob::Step(std::vector<KeyChange> changes) {
  const bool is_last = step() + 1 == trainer_.total_steps();
  const auto own_flags = [&] {
    return ControlFlags{.stop = stopping_.Requested() ? 1 : 0,
                        .save = saves_.ClockIsDue() ? 1 : 0,
                        .file_written = checkpointer_->file_written() ? 1 : 0};
  };
  const auto on_gradients = [&] {
    if (is_last) extras_.OnLastGradients(optimizer_);
  };
  extras_.BeforeStep();
  StepMetrics metrics = trainer_.Step({own_flags, on_gradients});
  extras_.AfterPipeline();
  if (trainer_.flags().stop > 0) stopping_.Agree();
  if (input_.counts) metrics.nll_baseline = input_.counts->training_nll();
  metrics.initial_valid_nll = std::exchange(initial_valid_nll_, std::nullopt);
  metrics.changed_keys = std::move(changes);
  metrics.validation = validations_.AfterStep(step(), is_last);
  report_->AddStep(metrics, trainer_.total_steps());
  if (const std::optional<std::string> warning = health_.Observe(metrics)) report_->Warn(*warning);
  if (!metrics.skipped) checkpointer_->Trust(step() - 1, health_.sound_step());
  if (health_.diverged()) EndInDivergence();
  return metrics;
}

// A save stays unfinished until a later step has shown that its weights give a gradient.
void TrainingJob::SaveIfDue(const StepMetrics& metrics) {
  if (metrics.skipped) return;
  if (trainer_.flags().file_written == world_.size()) checkpointer_->Finish();
  const bool best =
      metrics.validation && checkpointer_->WouldBeBest(validations_.Record(*metrics.validation));
  if (best || saves_.Wants(step(), trainer_.flags().save > 0)) Save(metrics.validation, true);
}

void TrainingJob::Save(const std::optional<Validation>& validation, bool in_background) {
  if (!saves_.Allows(step())) return;
  proto::Progress progress = trainer_.progress();
  progress.set_periodic(Finished() || saves_.IsPeriodic(step(), trainer_.flags().save > 0));
  validations_.Store(validation, progress);
  health_.Store(progress);
  report_->Sync();
  checkpointer_->Begin(progress, in_background);
  saves_.NoteSave(step());
}

// No further step will show whether these weights work, so an evaluation does. Unless validation
// already has, that comes after the save, which cannot wait.
void TrainingJob::SaveLastStep(const std::optional<StepMetrics>& last) {
  const std::optional<Validation> validation = last ? last->validation : std::nullopt;
  if (validation && !std::isfinite(validation->nll)) RefuseWeights();
  Save(validation, false);
  checkpointer_->Finish();
  if (!last || !input_.config.train().save()) return;
  if (!validation && !validations_.validator().WeightsWork()) RefuseWeights();
  if (const std::optional<std::string> warning = health_.JudgeLastWeights(step()))
    report_->Warn(*warning);
  if (!last->skipped) checkpointer_->Trust(step(), health_.sound_step());
}

void TrainingJob::EndInDivergence() {
  checkpointer_->Withdraw();
  const bool since_resume =
      input_.resumed && step() - health_.skips_in_a_row() == trainer_.first_step();
  const std::string checkpoints =
      since_resume ? checkpointer_->HowToGoBack() : checkpointer_->WhatRemains();
  const std::string fault =
      FirstAtFault(engine_, trainer_.last_feed(), trainer_.bad_microbatch(), trainer_.squares());
  throw SharedError(
      fmt::format("the gradient was not finite for {} steps in a row, starting from {}. {}; {}",
                  health_.skips_in_a_row(), fault, checkpoints, kDivergenceCure),
      false);
}

void TrainingJob::RefuseWeights() {
  checkpointer_->Withdraw();
  throw SharedError(
      fmt::format("the loss is not finite after step {}, so that step is not kept. {}; {}", step(),
                  checkpointer_->WhatRemains(), kDivergenceCure),
      false);
}

TrainingOutcome TrainingJob::Conclude(const std::filesystem::path& run) {
  const proto::TrainConfig& train = input_.config.train();
  if (const Patience& patience = validations_.patience(); patience.exhausted()) {
    Say(world_, "train.patience has run out: the last {} validation(s) gave no new best {}",
        patience.state().validations_since(), train.best_by());
  }
  const bool done = Finished() && !validations_.owed();
  Say(world_, "{} at step {}{}", done ? "finished" : "stopped", step(),
      train.save() ? ", saved in " + CheckpointPath(run, step()).string() : "");
  NameBest(world_, run, checkpointer_->best(), step());
  world_.Together(
      [&] {
        if (!stopping_.fault().empty()) throw std::runtime_error(stopping_.fault());
        if (!Finished() && !trainer_.data_fault().empty())
          throw std::runtime_error(trainer_.data_fault());
      },
      "the job's end");
  return done ? TrainingOutcome::kFinished : TrainingOutcome::kStopped;
}

TrainingOutcome TrainingJob::Run(const Opening& opening) {
  std::vector<KeyChange> changes = Open(opening);
  ValidateStoredWeights();
  std::optional<StepMetrics> last;
  while (!Finished() && !stopping_.agreed()) {
    last = Step(std::exchange(changes, {}));
    if (Finished() || stopping_.agreed()) break;
    SaveIfDue(*last);
    extras_.WriteProbes(*report_);
  }
  engine_.rank().transport.Finish();
  if (report_) report_->EndProgressLine();
  extras_.TakeTimes();
  SaveLastStep(last);
  extras_.Conclude(last);
  if (last) extras_.WriteProbes(*report_);
  return Conclude(opening.run);
}

}  // namespace deeppipe
