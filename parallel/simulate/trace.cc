#include "parallel/simulate/trace.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "parallel/simulate/order_timing.h"
#include "parallel/simulate/picture.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

using nlohmann::json;

constexpr double kMicroseconds = 1e6;
constexpr std::string_view kTraceMark = R"({"displayTimeUnit": "ms", "traceEvents": [)";

bool IsPicture(const std::filesystem::path& path) {
  return path.extension() == ".svg" || path.extension() == ".SVG";
}

struct Slice {
  int rank;
  Span span;
};

struct Arrow {
  bool forward;
  Slice from;
  Slice to;
};

// One for each message between two ranks whose tasks both ran.
std::vector<Arrow> ArrowsOf(const proto::Plan& plan, const Timeline& timeline) {
  const Pipeline pipeline = ShapeOf(plan);
  std::vector<Slice> slices(2 * static_cast<size_t>(pipeline.cells()));
  const auto slice_of = [&](const Task& task) -> Slice& {
    return slices[2 * pipeline.Cell(task.stage, task.microbatch) + (task.is_forward() ? 0 : 1)];
  };
  std::vector<Task> tasks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      const proto::Action& action = plan.ranks(rank).actions(position);
      if (IsTransfer(action) || action.kind() == proto::Action::W) continue;
      slice_of(tasks.emplace_back(TaskOf(action))) = {rank, timeline[rank][position]};
    }
  }
  std::vector<Arrow> arrows;
  for (const Task& task : tasks) {
    const Slice& from = slice_of(Prerequisite(pipeline, task).value_or(task));
    const Slice& to = slice_of(task);
    if (from.rank == to.rank || from.span.seconds() <= 0 || to.span.seconds() <= 0) continue;
    arrows.push_back({task.is_forward(), from, to});
  }
  return arrows;
}

// Streams the events, since a large plan has millions.
class TraceFile {
 public:
  explicit TraceFile(const std::filesystem::path& path) : file_(path) { file_.Write(kTraceMark); }

  void AddStep(const proto::Plan& plan, const TracedStep& step) {
    ++process_;
    Add(0, {{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", step.name}}}});
    for (int rank = 0; rank < plan.ranks_size(); ++rank) {
      AddRank(rank);
      for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
        const proto::Action& action = plan.ranks(rank).actions(position);
        if (!IsTransfer(action))
          AddTask(rank, TaskOf(action), plan.slices(), step.timeline[rank][position]);
      }
      AddSlice(rank, step.closing, {{"name", "optimizer"}, {"cat", "optimizer"}});
    }
    for (const auto& [forward, from, to] : ArrowsOf(plan, step.timeline))
      AddArrow(forward, from, to);
  }

  void Commit() {
    file_.Write("\n]}\n");
    file_.Commit();
  }

 private:
  void Add(int rank, json event) {
    event["pid"] = process_;
    event["tid"] = rank + 1;  // Viewers take thread 0 for the idle task.
    file_.Write(events_++ == 0 ? "\n" : ",\n");
    file_.Write(event.dump());
  }

  void AddRank(int rank) {
    const std::string name = fmt::format("rank {}", rank);
    Add(rank, {{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", name}}}});
    Add(rank, {{"ph", "M"}, {"name", "thread_sort_index"}, {"args", {{"sort_index", rank}}}});
  }

  // Slices end a nanosecond early, so that rounding cannot make neighbours overlap.
  void AddSlice(int rank, const Span& span, json event) {
    if (span.seconds() <= 0) return;
    event["ph"] = "X";
    event["ts"] = span.start * kMicroseconds;
    event["dur"] = std::max(0.0, span.seconds() * kMicroseconds - 1e-3);
    Add(rank, std::move(event));
  }

  void AddTask(int rank, const Task& task, int slices, const Span& span) {
    // The viewer's reserved names for blue, green, orange and green again.
    constexpr std::array<const char*, 4> kColours = {"thread_state_runnable",
                                                     "thread_state_running", "thread_state_iowait",
                                                     "thread_state_running"};
    const std::string& kind = proto::Action::Kind_Name(task.kind);
    AddSlice(rank, span,
             {{"name", fmt::format("{} {}", kind, LabelOf(task.microbatch, slices))},
              {"cat", kind},
              {"cname", kColours[task.kind]},
              {"args", {{"stage", task.stage}, {"microbatch", task.microbatch}}}});
  }

  // An arrow's ends bind to the slices that enclose them, so both lie just inside.
  void AddArrow(bool forward, const Slice& from, const Slice& to) {
    constexpr double kInside = 0.02;
    json event = {
        {"name", forward ? "activations" : "gradient"}, {"cat", "transfer"}, {"id", events_}};
    event["ph"] = "s";
    event["ts"] = (from.span.end - kInside * from.span.seconds()) * kMicroseconds;
    Add(from.rank, event);
    event["ph"] = "f";
    event["bp"] = "e";
    event["ts"] = (to.span.start + kInside * to.span.seconds()) * kMicroseconds;
    Add(to.rank, event);
  }

  AtomicFile file_;
  // Above every thread's number: Perfetto moves a thread that has its process's to the top.
  int process_ = 1000000;
  int64_t events_ = 0;
};

PictureRow RowOf(const proto::Plan& plan, const TracedStep& step) {
  PictureRow row = {.title = step.name, .end = step.closing.end};
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      const proto::Action& action = plan.ranks(rank).actions(position);
      const Span span = step.timeline[rank][position];
      if (IsTransfer(action) || span.seconds() <= 0) continue;
      row.tasks.push_back({rank, action.kind(), span, LabelOf(action.microbatch(), plan.slices())});
    }
  }
  return row;
}

}  // namespace

std::string_view TraceMarkOf(const std::filesystem::path& path) {
  return IsPicture(path) ? kPictureMark : kTraceMark;
}

void WriteTrace(const std::filesystem::path& path, const proto::Plan& plan,
                std::span<const TracedStep> steps) {
  if (IsPicture(path)) {
    std::vector<PictureRow> rows;
    for (const TracedStep& step : steps) rows.push_back(RowOf(plan, step));
    WriteFile(path, DrawTimelines(rows, {.in_seconds = steps.front().in_seconds}));
    return;
  }
  TraceFile file(path);
  for (const TracedStep& step : steps) file.AddStep(plan, step);
  file.Commit();
}

TracedStep MeasuredStep(std::string name, const proto::Plan& plan, Timeline timeline,
                        double step_seconds) {
  const std::vector<Arrow> arrows = ArrowsOf(plan, timeline);
  std::vector<double> shifts(plan.ranks_size());
  bool moved = true;
  for (int round = 0; moved && round < plan.ranks_size(); ++round) {
    moved = false;
    for (const auto& [forward, from, to] : arrows) {
      const double least = shifts[from.rank] + from.span.end - to.span.start;
      moved |= least > shifts[to.rank];
      shifts[to.rank] = std::max(shifts[to.rank], least);
    }
  }
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (Span& span : timeline[rank]) span = {span.start + shifts[rank], span.end + shifts[rank]};
  }
  const Span rest = {EndOf(timeline), step_seconds};
  return {std::move(name), std::move(timeline), rest};
}

TracedStep IdealStep(const Pipeline& pipeline, const proto::Plan& plan) {
  const OrderTiming timing = TimeOrder(pipeline, OrderOf(plan));
  TracedStep step = {.name = plan.schedule(), .in_seconds = false};
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    std::vector<Span>& spans = step.timeline.emplace_back();
    auto next = timing.spans[rank].begin();
    for (const proto::Action& action : plan.ranks(rank).actions()) {
      spans.push_back(IsTransfer(action) ? Span{} : *next++);
    }
  }
  return step;
}

TracedStep PredictedStep(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  StepTiming step = TimeStep(chain, machines, plan);
  return {"predicted", std::move(step.timeline), {step.passes_end, step.end}};
}

}  // namespace deeppipe
