#include "train/report/run_report.h"

#include <system_error>

#include "engine/messages.h"

namespace deeppipe {

RunReport::RunReport(const World& world, const std::filesystem::path& run, int64_t last_step,
                     bool has_probes)
    : world_(world) {
  if (!world.is_coordinator()) return;
  metrics_.emplace(run, last_step);
  DropLaterSteps(run / "probes.jsonl", last_step);
  if (has_probes) probes_.emplace(run / "probes.jsonl");
}

void RunReport::AddStep(const StepMetrics& metrics, int64_t total_steps) {
  LOG(INFO) << fmt::format("step {}: loss {:.4f}, busy for {:.3f} of {:.3f} s", metrics.step,
                           metrics.loss, metrics.busy_seconds[world_.rank()], metrics.step_seconds);
  if (!metrics_) return;
  metrics_->Append(metrics);
  progress_.Update(metrics, total_steps);
}

void RunReport::AddValidation(int64_t step, const Validation& validation) {
  Say(world_, "step {}{}", step, DescribeValidation(validation));
  try {
    if (metrics_) metrics_->AddValidation(step, validation);
  } catch (const std::system_error& error) {
    Warn(error.what());
  }
}

void RunReport::AddProbes(const std::string& line) {
  if (probes_) probes_->Append(line + "\n");
}

void RunReport::Warn(const std::string& warning) {
  EndProgressLine();
  deeppipe::Warn(world_, "{}", warning);
}

void RunReport::EndProgressLine() { progress_.End(); }

void RunReport::Sync() {
  if (metrics_) metrics_->Sync();
}

}  // namespace deeppipe
