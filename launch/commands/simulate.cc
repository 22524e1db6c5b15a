// `deeppipe simulate`: a schedule on abstract costs.
#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "launch/command.h"
#include "launch/flags.h"
#include "launch/output_file.h"
#include "parallel/plan/lowering.h"
#include "parallel/schedule/ideal.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/schedule/schedules.h"
#include "parallel/simulate/drawing.h"
#include "parallel/simulate/order_timing.h"
#include "parallel/simulate/trace.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "runtime/io/ticker.h"

DEFINE_string(schedule, "auto", "");
DEFINE_string(plan, "", "");
DEFINE_int32(microbatches, 0, "");
DEFINE_int32(chunks, 0, "");
DEFINE_int32(slices, 1, "");
DEFINE_double(attention, 0, "");
DEFINE_string(costs, "1,1,1,0", "");
DEFINE_double(max_inflight, 0, "");
DECLARE_string(trace);

namespace deeppipe {
namespace {

bool Given(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

int Count(const char* flag, int value) {
  if (value >= 1) return value;
  throw UserError("simulate needs --{}=N, with N at least 1; see `deeppipe simulate --help`", flag);
}

IdealCosts ReadCosts(std::string_view text) {
  constexpr double kLargest = 1e15;
  std::array<double, 4> values = {};
  const char* at = text.data();
  bool good = true;
  for (size_t i = 0; good && i < values.size(); ++i) {
    while (at != text.end() && *at == ' ') ++at;
    const auto [end, error] = std::from_chars(at, text.end(), values[i]);
    const bool ends_well =
        i + 1 == values.size() ? end == text.end() : end != text.end() && *end == ',';
    good = error == std::errc() && ends_well && values[i] >= 0 && values[i] <= kLargest;
    if (good && end != text.end()) at = end + 1;
  }
  if (!good || values[0] + values[1] + values[2] < 1 / kLargest) {
    throw UserError(
        "--costs cannot be \"{}\"; write F,B,W,c as four numbers from 0 to {:g}, with some work "
        "among the first three, such as --costs=1,1.2,0.8,0.05",
        text, kLargest);
  }
  return {values[0], values[1], values[2], values[3]};
}

IdealSchedule ScheduleFromFlags() {
  IdealJob job = {.costs = ReadCosts(FLAGS_costs)};
  if (!(FLAGS_attention >= 0 && FLAGS_attention <= 1)) {
    throw UserError("--attention is a share of F and B, so it must be from 0 to 1");
  }
  job.costs.growing_share = FLAGS_attention;
  if (!FLAGS_plan.empty()) {
    for (const char* flag :
         {"schedule", "ranks", "microbatches", "chunks", "slices", "max_inflight"}) {
      if (Given(flag)) throw UserError("--plan gives the whole order; leave out --{}", flag);
    }
    return TimePlanFile(FLAGS_plan, job.costs);
  }
  const std::vector<std::string> words = AllWords(*proto::PipelineConfig::Schedule_descriptor());
  if (std::ranges::count(words, FLAGS_schedule) == 0) {
    throw UserError("--schedule cannot be \"{}\"; use {}", FLAGS_schedule, fmt::join(words, ", "));
  }
  job.schedule = ChoiceOf<Schedule>(FLAGS_schedule);
  job.ranks = Count("ranks", FLAGS_ranks);
  job.microbatches = Count("microbatches", FLAGS_microbatches);
  if (Given("chunks")) job.chunks = Count("chunks", FLAGS_chunks);
  job.slices = Count("slices", FLAGS_slices);
  if (job.microbatches % job.slices != 0) {
    throw UserError("--microbatches={} would end inside a window; give a multiple of --slices={}",
                    job.microbatches, job.slices);
  }
  if (Given("max_inflight")) {
    if (!(FLAGS_max_inflight >= job.slices)) {
      throw UserError("no schedule keeps within --max_inflight={}; the least that fits is {}",
                      FLAGS_max_inflight, job.slices);
    }
    job.max_in_flight = FLAGS_max_inflight;
  }
  return ScheduleIdeal(job);
}

// The order may have millions of entries, so it is printed as it is walked.
void PrintJson(const IdealSchedule& result) {
  const Pipeline& pipeline = result.pipeline;
  fmt::print(R"({{"makespan": {}, "bubble": {}, "peak_inflight": {}, "lower_bound": {}, )"
             R"("stages": {}, "order": [)",
             result.makespan, result.bubble, result.peak_in_flight, LowerBound(pipeline, true),
             pipeline.stage_count());
  for (const std::vector<Task>& tasks : result.order) {
    fmt::print("{}[", &tasks == result.order.data() ? "" : ", ");
    for (const Task& task : tasks) {
      fmt::print(R"({}["{}", {}, {}])", &task == tasks.data() ? "" : ", ",
                 proto::Action::Kind_Name(task.kind), task.stage, task.microbatch);
    }
    fmt::print("]");
  }
  fmt::print("]}}\n");
}

void PrintDrawing(const IdealSchedule& result) {
  DrawingStyle style = {.columns = 160};
  if (winsize size = {}; ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    style = {.columns = size.ws_col, .colour = std::getenv("NO_COLOR") == nullptr};
  }
  fmt::print(
      "{}\nmakespan {:.6g} (no order on these {} stages beats {:.6g}), bubble {:.1f}%, "
      "peak in flight {:.6g}\n",
      DrawOrder(result.pipeline, result.order, style), result.makespan,
      result.pipeline.stage_count(), LowerBound(result.pipeline, true), 100 * result.bubble,
      result.peak_in_flight);
}

int Simulate(const Invocation& /*invocation*/) {
  CheckOutputFile(FLAGS_out, "--out", kPlanFileMark, {FLAGS_plan});
  CheckOutputFile(FLAGS_trace, "--trace", TraceMarkOf(FLAGS_trace), {FLAGS_plan});
  std::optional<Ticker> ticker(std::in_place, "searching for an order");
  const IdealSchedule result = ScheduleFromFlags();
  ticker.reset();
  if (FLAGS_attention > 0 && result.pipeline.run_length == 1) {
    throw UserError("--attention would be ignored, since it makes slices unequal; give --slices");
  }
  if (!FLAGS_trace.empty()) {
    const proto::Plan plan =
        Lower(result.pipeline, result.order, FLAGS_plan.empty() ? FLAGS_schedule : FLAGS_plan);
    WriteTrace(FLAGS_trace, plan, std::array{IdealStep(result.pipeline, plan)});
  }
  if (!FLAGS_out.empty()) {
    proto::Plan plan = Lower(result.pipeline, result.order, FLAGS_schedule);
    for (proto::Stage& stage : *plan.mutable_stages()) stage.clear_units();
    WriteFile(FLAGS_out, PlanFileText(plan));
  }
  (FLAGS_json ? PrintJson : PrintDrawing)(result);
  return 0;
}

const CommandRegistration kSimulate({
    .name = "simulate",
    .summary = "Time a schedule on abstract costs, and draw it.",
    .example =
        "deeppipe simulate --schedule=zb_v --ranks=4 --microbatches=8 --costs=1,1.2,0.8,0.05",
    .flags = {{"schedule", "NAME",
               "auto (default), gpipe, 1f1b, interleaved, zero_bubble or zb_v."},
              {"ranks", "P", "Ranks in the pipeline."},
              {"microbatches", "M", "Micro-batches in a step."},
              {"chunks", "V", "Stages per rank. Left out, the schedule chooses."},
              {"costs", "F,B,W,c", "A rank's times for a micro-batch, and a message's (1,1,1,0)."},
              {"slices", "S", "Micro-batches that are the slices of one window (1)."},
              {"attention", "SHARE", "The share of F and B that grows along a window (0)."},
              {"max_inflight", "K", "The most micro-batches' activations that a rank may hold."},
              {"plan", "PLAN.txtpb",
               "Time your own order, in place of the flags above but the costs."},
              {"out", "PLAN.txtpb", "Write the order, to edit or to use as pipeline.plan."},
              {"trace", "FILE", "Write the timeline: a picture if FILE is .svg, else JSON."},
              {"json", "", "Print JSON, with the order, in place of the drawing."}},
    .run = Simulate,
});

}  // namespace
}  // namespace deeppipe
