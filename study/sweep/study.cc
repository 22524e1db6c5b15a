#include "study/sweep/study.h"

#include <chrono>
#include <fstream>
#include <sstream>

#include "engine/messages.h"
#include "model/config.h"
#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/output_folder.h"
#include "runtime/io/text_proto.h"
#include "study/forecast/forecast_report.h"
#include "study/sweep/plots.h"
#include "study/sweep/point_runner.h"
#include "study/sweep/report.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// Parts of a study take turns at what they share.
constexpr FolderLock::IfBusy kTakeTurns = FolderLock::IfBusy::kWait;

// A study's table is known by its head, and its plots by being in its page too.
FileNames EarlierReport(const fs::path& out) {
  const auto read = [&](const std::string& name) {
    std::ostringstream text;
    text << std::ifstream(out / name).rdbuf();
    return std::move(text).str();
  };
  if (!read("results.csv").starts_with("sweep,cluster,")) return {};
  FileNames names = FilesMatching(out, R"(results\.csv|report\.html)");
  const std::string page = read("report.html");
  for (const std::string& name : FilesMatching(out, R"(sweep\d+\.svg)")) {
    if (page.find(read(name)) != std::string::npos) names.insert(name);
  }
  return names;
}

std::string PlotName(size_t sweep) { return fmt::format("sweep{}.svg", sweep + 1); }

void RequireFolder(const fs::path& out, const StudyPoints& listed) {
  FileNames names = {"results.csv", "report.html"};
  for (size_t i = 0; i < listed.sweeps.size(); ++i) names.insert(PlotName(i));
  const OutputFolder folder(out, kTakeTurns);
  folder.RequireFree(names, EarlierReport(out));
}

fs::path ResultPath(const fs::path& out, const Point& point) {
  return out / "points" / (point.key + ".txtpb");
}

void LoadResult(const fs::path& out, Point& point) {
  if (point.result || !fs::exists(ResultPath(out, point))) return;
  try {
    MergeTextFile(ResultPath(out, point), point.result.emplace());
  } catch (const UserError& error) {
    throw UserError("{}. Delete that file to have its point done again", error.what());
  }
  if (!point.result->has_format_version()) point.result.reset();
}

void LoadResults(const fs::path& out, StudyPoints& listed) {
  for (SweepPoints& swept : listed.sweeps) {
    for (Point& point : swept.points) LoadResult(out, point);
  }
}

void Publish(const fs::path& out, StudyPoints& listed) {
  const OutputFolder folder(out, kTakeTurns);
  LoadResults(out, listed);
  WriteFile(folder.Draft() / "results.csv", StudyCsv(listed));
  WriteFile(folder.Draft() / "report.html", StudyHtml(listed));
  const SeriesColours colours = ColoursOf(listed);
  for (size_t i = 0; i < listed.sweeps.size(); ++i) {
    WriteFile(folder.Draft() / PlotName(i), PlotSweep(listed.sweeps[i], colours));
  }
  folder.Commit(EarlierReport(out));
}

std::string Outcome(const proto::PointResult& result) {
  if (!result.has_simulated()) return result.fits() ? "refused: " + result.note() : "does not fit";
  const std::string simulated = "simulated " + FormatSeconds(result.simulated().step_seconds());
  if (!result.has_measured()) return simulated;
  return simulated + ", measured " + FormatSeconds(result.measured().step_seconds());
}

// Returns false if the point could not be run.
bool DoPoint(const World& world, const PointRunner& runner, const fs::path& out,
             const SweepPoints& swept, Point& point) {
  if (runner.IsDone(swept, point)) return true;
  // Another job may be at the same point.
  const FolderLock turn(runner.WorkFolder(point).parent_path(), kTakeTurns);
  point.result.reset();
  LoadResult(out, point);
  if (runner.IsDone(swept, point)) return true;
  const std::string name =
      fmt::format("{}: {} {}, {}", swept.sweep.name(), swept.x_name, point.x, point.series);
  bool ran = true;
  try {
    runner.Run(swept, point);
    Say(world, "{}: {}, at {}", name, Outcome(*point.result), SpecOf(point.config).ShapeText());
  } catch (const std::runtime_error& error) {
    ran = false;
    Warn(world, "{}: {}", name, error.what());
    if (point.result) point.result->set_note(error.what());
  }
  if (point.result) WriteFile(ResultPath(out, point), ToText(*point.result));
  return ran;
}

}  // namespace

int RunStudy(World& world, const StudyRequest& request) {
  using Clock = std::chrono::steady_clock;
  StudyPoints listed = ReadStudy(request.config);
  const fs::path out = fs::absolute(request.out);
  RequireFolder(out, listed);
  LoadResults(out, listed);
  CreateOutputFolder(out / "points");
  const PointRunner runner(world, listed.study, out);
  int number = 0;
  int failures = 0;
  // The report has every sweep, so writing it after each would cost the square of their number.
  constexpr int kWorkPerReport = 20;
  Clock::time_point next_report = Clock::now() + std::chrono::seconds(5);
  for (SweepPoints& swept : listed.sweeps) {
    for (Point& point : swept.points) {
      if (number++ % request.parts != request.part) continue;
      if (!DoPoint(world, runner, out, swept, point)) ++failures;
    }
    const Clock::time_point start = Clock::now();
    if (start < next_report && &swept != &listed.sweeps.back()) continue;
    Publish(out, listed);
    next_report = Clock::now() + kWorkPerReport * (Clock::now() - start);
  }
  return failures;
}

}  // namespace deeppipe
