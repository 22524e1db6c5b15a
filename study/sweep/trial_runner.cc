#include "study/sweep/trial_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "runtime/io/folder_lock.h"
#include "study/sweep/run_metrics.h"
#include "study/sweep/shapes.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// The last layer always stays, since under some schemes its norm is the head's too.
int SkippableLayers(const proto::Config& config) { return DepthOf(config) - 1; }

int SpansOf(const SweepPoints& swept, const Point& point, const Trial& trial) {
  const bool first_seed = swept.sweep.seed().empty() || trial.seed == swept.sweep.seed(0);
  if (!first_seed || !point.config.train().save()) return 0;
  return std::min(swept.sweep.skipped_spans(), SkippableLayers(point.config));
}

// The layout never changes the answer, so a point that is too large trains on a shorter pipeline.
// Returns that pipeline's ranks.
int FitTo(int capacity, int ranks, proto::PipelineConfig& pipeline) {
  if (int64_t{ranks} * pipeline.data_parallel() <= capacity) return ranks;
  const int replicas = pipeline.data_parallel() <= capacity ? pipeline.data_parallel() : 1;
  pipeline.clear_plan();
  pipeline.clear_partition();
  pipeline.clear_head_slices();
  pipeline.set_data_parallel(replicas);
  return std::min(ranks, capacity / replicas);
}

bool Diverged(const ProcessResult& run) {
  const std::string error = ErrorIn(run);
  return run.status != 0 && (error.starts_with("error: the gradient was not finite") ||
                             error.starts_with("error: the loss is not finite"));
}

}  // namespace

bool TrialRunner::IsDone(const SweepPoints& swept, const Point& point, const Trial& trial) const {
  if (!trial.result) return false;
  if (!trial.result->has_valid_nll()) return true;
  const bool keeps = study_.keep_models() && point.config.train().save();
  return (!keeps || trial.result->kept_model()) &&
         trial.result->skips_size() >= SpansOf(swept, point, trial);
}

proto::TrialResult::Skip TrialRunner::Skip(const Trial& trial, const proto::Config& config,
                                           int ranks, int span, int spans) const {
  const fs::path folder = folder_.RunOf(trial.key);
  proto::TrialResult::Skip skip;
  skip.set_first(SkippableLayers(config) * span / spans);
  skip.set_last(SkippableLayers(config) * (span + 1) / spans - 1);
  const ProcessResult result = launcher_.Run(
      ranks,
      {"evaluate", "--json", "--model=" + (folder / "run").string(), "--data=" + study_.data(),
       fmt::format("--skip_layers={}-{}", skip.first(), skip.last()),
       "runtime.device=" + config.runtime().device(),
       fmt::format("runtime.threads={}", config.runtime().threads())},
      folder / "evaluate.log");
  RequireSuccess("evaluate", result, folder / "evaluate.log");
  std::istringstream lines(result.output);
  for (std::string line; std::getline(lines, line);) {
    nlohmann::json figures = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (figures.is_object() && figures["valid_nll"].is_number())
      skip.set_valid_nll(figures["valid_nll"]);
  }
  return skip;
}

void TrialRunner::Run(const SweepPoints& swept, const Point& point, Trial& trial) const {
  const fs::path run = folder_.RunOf(trial.key) / "run";
  const fs::path log = folder_.RunOf(trial.key) / "train.log";
  proto::Config config = ConfigOf(point, trial);
  const int ranks = FitTo(launcher_.Capacity(config.runtime()), std::max(1, point.ranks_used()),
                          *config.mutable_pipeline());
  const int replicas = config.pipeline().data_parallel();
  // The ranks of a study that was killed may take a moment to end.
  static_cast<void>(FolderLock(run, FolderLock::IfBusy::kWait));
  const ProcessResult trained =
      launcher_.Run(ranks * replicas,
                    {"train", "--config=" + folder_.StoreConfig(trial.key, config).string(),
                     "--data=" + study_.data(), "--out=" + run.string()},
                    log);

  proto::TrialResult result;
  if (!Diverged(trained)) {
    RequireSuccess("train", trained, log);
    result = ReadRunMetrics(run, study_.warmup_steps());
  }
  result.set_format_version(result.format_version());
  result.set_ranks(ranks);
  result.set_replicas(replicas);
  result.set_kept_model(study_.keep_models() || (trial.result && trial.result->kept_model()));
  const int spans = result.has_valid_nll() ? SpansOf(swept, point, trial) : 0;
  for (int span = 0; span < spans; ++span)
    *result.add_skips() = Skip(trial, config, ranks, span, spans);
  trial.result = result;
  folder_.Store(trial);
  if (result.kept_model()) return;
  // One rename ends them all, so that a kill cannot leave half of one to resume from.
  const fs::path spent = folder_.RunOf(trial.key) / "spent";
  fs::remove_all(spent);
  if (fs::exists(run / "checkpoints")) fs::rename(run / "checkpoints", spent);
  fs::remove_all(spent);
}

}  // namespace deeppipe
