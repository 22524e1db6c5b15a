#include "study/sweep/study.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "engine/messages.h"
#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "study/forecast/forecast_report.h"
#include "study/sweep/plots.h"
#include "study/sweep/point_runner.h"
#include "study/sweep/report.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// Parts of a study take turns at the files that they share.
class FolderTurn {
 public:
  explicit FolderTurn(const fs::path& folder)
      : descriptor_(open((folder / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    flock(descriptor_, LOCK_EX);
  }
  ~FolderTurn() { close(descriptor_); }
  FolderTurn(const FolderTurn&) = delete;
  FolderTurn& operator=(const FolderTurn&) = delete;

 private:
  int descriptor_;
};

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
  const FolderTurn turn(out);
  LoadResults(out, listed);
  WriteFile(out / "results.csv", StudyCsv(listed));
  WriteFile(out / "report.html", StudyHtml(listed));
  for (size_t i = 0; i < listed.sweeps.size(); ++i) {
    WriteFile(out / fmt::format("sweep{}.svg", i + 1), PlotSweep(listed.sweeps[i]));
  }
}

std::string Outcome(const proto::PointResult& result) {
  if (!result.has_simulated()) return result.fits() ? "refused: " + result.note() : "does not fit";
  const std::string simulated = "simulated " + FormatSeconds(result.simulated().step_seconds());
  if (!result.has_measured()) return simulated;
  return simulated + ", measured " + FormatSeconds(result.measured().step_seconds());
}

}  // namespace

int RunStudy(World& world, const StudyRequest& request) {
  StudyPoints listed = ReadStudy(request.config);
  const fs::path out = fs::absolute(request.out);
  std::error_code absent;
  for (const char* name : {"results.csv", "report.html"}) {
    if (fs::exists(out / name, absent) && !fs::exists(out / ".lock", absent)) {
      throw UserError("{} is not a study's, and would be overwritten; choose another --out",
                      (out / name).string());
    }
  }
  LoadResults(out, listed);
  CreateOutputFolder(out / "points");
  const PointRunner runner(world, listed.study, out);
  int number = 0;
  int failures = 0;
  for (SweepPoints& swept : listed.sweeps) {
    for (Point& point : swept.points) {
      if (number++ % request.parts != request.part) continue;
      LoadResult(out, point);
      if (runner.IsDone(swept, point)) continue;
      const std::string name =
          fmt::format("{}: {} {}, {}", swept.sweep.name(), swept.x_name, point.x, point.series);
      try {
        runner.Run(swept, point);
        Say(world, "{}: {}", name, Outcome(*point.result));
      } catch (const std::runtime_error& error) {
        ++failures;
        Warn(world, "{}: {}", name, error.what());
        if (point.result) point.result->set_note(error.what());
      }
      const FolderTurn turn(out);
      if (point.result) WriteFile(ResultPath(out, point), ToText(*point.result));
    }
    Publish(out, listed);
  }
  fs::remove(out / "runs", absent);  // Only if it is empty.
  return failures;
}

}  // namespace deeppipe
