#include "train/report/extras.h"

#include "train/report/gradient_export.h"
#include "train/report/step_trace.h"
#include "train/stopping.h"

namespace deeppipe {
namespace {

constexpr std::string_view kTimes = "the operations' times";

}  // namespace

Extras::Extras(Engine& engine, const TrainingInput& input, const TrainingRequest& request,
               const StartingPoint& start, const Trainer& trainer)
    : engine_(engine),
      request_(request),
      trainer_(trainer),
      probe_every_(input.config.train().probe_every()),
      timer_(dynamic_cast<TimedBackend*>(&engine.rank().backend)) {
  if (start.resumes) probe_origin_ = start.stored->manifest().probe_origin();
  if (probe_every_ > 0)
    probes_.emplace(engine, *input.corpus.train, trainer.progress().step(), probe_origin_);
}

// The first step touches its memory for the first time, so it counts only if it is alone.
void Extras::BeforeStep() {
  if (timer_ != nullptr && steps_begun_++ < 2) timer_->Reset();
}

void Extras::OnLastGradients(const Optimizer& optimizer) const {
  if (request_.gradients.empty()) return;
  ExportGradients(engine_.rank(), engine_.spec(), engine_.stages().weights(), optimizer.owned(),
                  request_.gradients);
}

void Extras::AfterPipeline() {
  if (!request_.trace.empty()) spans_ = trainer_.executor().Spans();
}

void Extras::WriteProbes(RunReport& report) {
  const int64_t step = trainer_.progress().step();
  if (probes_ && IsDue(step, probe_every_))
    report.AddProbes(probes_->Line(step, trainer_.squares()));
}

void Extras::TakeTimes() {
  if (timer_ != nullptr) engine_.rank().world.Together([&] { times_ = timer_->Report(); }, kTimes);
}

void Extras::Conclude(const std::optional<StepMetrics>& last) const {
  World& world = engine_.rank().world;
  if (timer_ != nullptr) {
    const std::vector<std::string> tables = world.Gather(times_, kTimes);
    for (int rank = 0; rank < world.size() && world.is_coordinator(); ++rank) {
      fmt::print("Rank {}\n{}\n", rank, tables[rank]);
    }
  }
  if (!last || request_.trace.empty()) return;
  WriteStepTrace(engine_.rank(), engine_.job(), spans_, *last, !request_.cluster.empty(),
                 request_.trace);
}

}  // namespace deeppipe
