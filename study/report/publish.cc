#include "study/report/publish.h"

#include <fmt/format.h>

#include <fstream>
#include <sstream>

#include "runtime/io/files.h"
#include "runtime/io/output_folder.h"
#include "study/report/csv.h"
#include "study/report/page.h"
#include "study/report/plots.h"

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

}  // namespace

void RequireRoomForReport(const StudyFolder& out, const StudyPoints& listed) {
  FileNames names = {"results.csv", "report.html"};
  for (size_t i = 0; i < listed.sweeps.size(); ++i) names.insert(PlotName(i));
  const OutputFolder folder(out.path(), kTakeTurns);
  folder.RequireFree(names, EarlierReport(out.path()));
}

void Publish(const StudyFolder& out, StudyPoints& listed) {
  const OutputFolder folder(out.path(), kTakeTurns);
  out.Load(listed);
  WriteFile(folder.Draft() / "results.csv", StudyCsv(listed));
  WriteFile(folder.Draft() / "report.html", StudyHtml(listed));
  const SeriesColours colours = ColoursOf(listed);
  for (size_t i = 0; i < listed.sweeps.size(); ++i) {
    WriteFile(folder.Draft() / PlotName(i), PlotSweep(listed.sweeps[i], colours));
  }
  folder.Commit(EarlierReport(out.path()));
}

}  // namespace deeppipe
