#include "parallel/schedule/ideal.h"

#include <algorithm>
#include <utility>

#include "parallel/schedule/plan_file.h"
#include "parallel/schedule/search/order_search.h"
#include "parallel/simulate/order_timing.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

Chain EqualUnits(const IdealCosts& costs, int stages, int ranks, int slices) {
  const double chunks = 1.0 * stages / ranks;
  const double slope = 2 * costs.growing_share / slices / chunks;
  const Unit unit = {.forward_seconds = costs.forward / chunks,
                     .input_gradient_seconds = costs.input_gradient / chunks,
                     .weight_gradient_seconds = costs.weight_gradient / chunks,
                     .recompute_seconds = costs.forward / chunks,
                     .forward_growth = slope * costs.forward,
                     .backward_growth = slope * costs.input_gradient};
  return {.units = std::vector(stages, unit), .run_length = slices};
}

Machines IdealLinks(const IdealCosts& costs, int ranks) {
  return {.ranks = ranks, .within_host = {.latency_seconds = costs.latency}};
}

Pipeline EqualStages(const IdealJob& job, Placement placement, int chunks) {
  const int stages = job.ranks * chunks;
  return MakePipeline(
      EqualUnits(job.costs, stages, job.ranks, job.slices), IdealLinks(job.costs, job.ranks),
      {.units = std::vector(stages, 1), .stage_ranks = Place(placement, job.ranks, chunks)},
      job.microbatches);
}

IdealSchedule Timed(const Pipeline& pipeline, Order order) {
  const double makespan = TimeOrder(pipeline, order).makespan;
  const double chunks = 1.0 * pipeline.stage_count() / pipeline.ranks;
  const StageCost& stage = pipeline.stages.front();
  const double work = pipeline.microbatches * chunks * (stage.forward + stage.backward);
  const double peak = PeakChunks(order) / chunks;
  return {pipeline, std::move(order), makespan, std::max(0.0, 1 - work / makespan), peak};
}

// The slack lets a cap be written as a rounded decimal, such as 4.666666.
double Cap(const IdealJob& job) {
  return std::min<double>(job.max_in_flight.value_or(job.microbatches), job.microbatches) + 1e-5;
}

IdealSchedule Named(const IdealJob& job, Schedule schedule, int chunks) {
  const Pipeline pipeline = EqualStages(job, PlacementOf(schedule), chunks);
  return Timed(pipeline, NamedOrder(schedule, pipeline));
}

void KeepBetter(IdealSchedule candidate, std::optional<IdealSchedule>& best) {
  const bool faster = !best || candidate.makespan < best->makespan * (1 - 1e-9);
  if (faster ||
      (candidate.makespan <= best->makespan && candidate.peak_in_flight < best->peak_in_flight)) {
    best = std::move(candidate);
  }
}

void Search(const IdealJob& job, Placement placement, int chunks, int64_t work,
            std::optional<IdealSchedule>& best) {
  const Pipeline pipeline = EqualStages(job, placement, chunks);
  const int cap = static_cast<int>(Cap(job) * chunks);
  OrderSearch search(pipeline, std::vector<Caps>(job.ranks, {cap, cap}), 0);
  for (const Schedule schedule : NamedSchedules()) {
    if (PlacementOf(schedule) != placement || !AllowsChunks(schedule, chunks)) continue;
    IdealSchedule named = Named(job, schedule, chunks);
    if (named.peak_in_flight > Cap(job)) continue;
    search.Offer(named.order);
    KeepBetter(std::move(named), best);
  }
  if (best && best->makespan <= LowerBound(pipeline, true) * (1 + 1e-9)) return;
  // A large pipeline gets the trials that it needs, up to a few seconds' worth.
  constexpr int64_t kLargeFactor = 10;
  const int64_t affordable = work / search.work_per_trial();
  const int64_t trials = std::max(std::min<int64_t>(affordable, 2000),
                                  std::clamp<int64_t>(kLargeFactor * affordable, 2, 100));
  search.Improve(static_cast<int>(trials));
  KeepBetter(Timed(pipeline, search.order()), best);
}

IdealSchedule Auto(const IdealJob& job) {
  constexpr int64_t kWork = 1'000'000;
  std::optional<IdealSchedule> best;
  const std::vector<int> counts = job.chunks ? std::vector{*job.chunks} : std::vector{1, 2, 4};
  for (const int chunks : counts) {
    if (int64_t{chunks} * job.ranks * job.microbatches > kMaxStageMicrobatches) break;
    Search(job, Placement::kLooped, chunks, kWork / std::ssize(counts), best);
    if (chunks > 1) Search(job, Placement::kV, chunks, kWork / std::ssize(counts), best);
  }
  return std::move(best).value_or(IdealSchedule{});
}

}  // namespace

IdealSchedule ScheduleIdeal(const IdealJob& job) {
  const int chunks = job.chunks.value_or(DefaultChunks(job.schedule, 1, 2));
  CheckPlanSize(int64_t{job.ranks} * chunks, job.microbatches,
                "--ranks, --chunks or --microbatches");
  if (job.schedule == kAutoSchedule) return Auto(job);
  if (!AllowsChunks(job.schedule, chunks)) {
    throw UserError(
        "zb_v has 2 stages per rank, not --chunks={}; leave that out, or use zero_bubble or auto",
        chunks);
  }
  IdealSchedule named = Named(job, job.schedule, chunks);
  if (named.peak_in_flight > Cap(job)) {
    throw UserError(
        "{} has {} in flight at its peak, over --max_inflight={}; raise that, or use "
        "--schedule=auto, which fits any cap from {}",
        WordOf(job.schedule), named.peak_in_flight, job.max_in_flight.value_or(0), job.slices);
  }
  return named;
}

IdealSchedule TimePlanFile(const std::string& path, const IdealCosts& costs) {
  proto::Plan file;
  MergeTextFile(path, file);
  if (file.stages().empty() || file.ranks().empty() || !file.has_microbatches()) {
    throw UserError("{} must give `microbatches`, `stages` and `ranks`; see docs/schedules.md",
                    path);
  }
  for (proto::Stage& stage : *file.mutable_stages()) {
    stage.set_units(1);
    stage.clear_head_slices();
  }
  const Chain chain = EqualUnits(costs, file.stages_size(), file.ranks_size(), file.slices());
  const Machines machines = IdealLinks(costs, file.ranks_size());
  const proto::Plan plan = CompletePlan(file, path, chain, machines, {}, file.microbatches());
  return Timed(MakePipeline(chain, machines, LayoutOf(plan), plan.microbatches()), OrderOf(plan));
}

}  // namespace deeppipe
