#include "train/report/step_trace.h"

#include <cstring>
#include <system_error>

#include "engine/messages.h"
#include "parallel/simulate/trace.h"

namespace deeppipe {

void WriteStepTrace(RankContext rank, const JobPlan& job, std::span<const Span> own,
                    const StepMetrics& metrics, bool with_prediction,
                    const std::filesystem::path& path) {
  const std::vector<std::string> all = rank.world.Gather(
      {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Span)}, "the timeline");
  if (!rank.world.is_coordinator()) return;
  Timeline timeline;
  for (int place = 0; place < rank.place.ranks; ++place) {
    const std::string& bytes = all[rank.place.WorldRank(0, place)];
    void* spans = timeline.emplace_back(bytes.size() / sizeof(Span)).data();
    std::memcpy(spans, bytes.data(), bytes.size());
  }
  std::vector<TracedStep> steps = {MeasuredStep(fmt::format("measured, step {}", metrics.step),
                                                job.plan, timeline, metrics.step_seconds)};
  if (with_prediction) {
    steps.push_back(PredictedStep(job.chain, job.machines, job.plan));
  }
  try {
    WriteTrace(path, job.plan, steps);
  } catch (const std::system_error& error) {
    Warn(rank.world, "{}", error.what());
  }
}

}  // namespace deeppipe
