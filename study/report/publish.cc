#include "study/report/publish.h"

#include <fmt/format.h>

#include <fstream>

#include "runtime/io/console.h"
#include "runtime/io/files.h"
#include "runtime/io/output_folder.h"
#include "store/file_record.h"
#include "study/report/csv.h"
#include "study/report/page.h"
#include "study/report/plots.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// Parts of a study take turns at what they share.
constexpr FolderLock::IfBusy kTakeTurns = FolderLock::IfBusy::kWait;

constexpr const char* kRecord = "checksums.json";
constexpr int kRecordVersion = 1;

std::string PlotName(size_t sweep) { return fmt::format("sweep{}.svg", sweep + 1); }

FileNames ReportNames(const StudyPoints& listed) {
  FileNames names = {"results.csv", "report.html", kRecord};
  for (size_t i = 0; i < listed.sweeps.size(); ++i) names.insert(PlotName(i));
  return names;
}

struct EarlierReport {
  FileNames unchanged;
  FileNames edited;  // Only those that the new report would replace.

  FileNames all() const {
    FileNames names = unchanged;
    names.insert(edited.begin(), edited.end());
    return names;
  }
};

// A report without a record is known by its table's head, and any of its files may have been
// edited.
EarlierReport FindEarlierReport(const fs::path& out, const StudyPoints& listed) {
  EarlierReport earlier = {.unchanged = UnchangedFiles(out, kRecord), .edited = {}};
  std::string head;
  std::getline(std::ifstream(out / "results.csv"), head);
  const FileNames names = ReportNames(listed);
  FileNames own = RecordedFiles(out, kRecord);
  if (own.empty() && head.starts_with("sweep,cluster,")) own = names;
  for (const std::string& name : names) {
    if (own.contains(name) && !earlier.unchanged.contains(name) &&
        fs::is_regular_file(out / name)) {
      earlier.edited.insert(name);
    }
  }
  return earlier;
}

// A refusal would end a long study because somebody saved its table from a spreadsheet.
void KeepCopy(const OutputFolder& folder, const fs::path& name) {
  const fs::path file = folder.path() / name;
  for (int number = 1;; ++number) {
    const std::string kept =
        fmt::format("{}.kept{}{}", name.stem().string(), number, name.extension().string());
    if (fs::exists(fs::symlink_status(folder.path() / kept))) continue;
    WriteFile(folder.Draft() / kept, ReadFile(file, static_cast<int64_t>(fs::file_size(file))));
    PrintToStderr("{} may have been edited, and is kept as {}\n", file.string(), kept);
    return;
  }
}

}  // namespace

void RequireRoomForReport(const StudyFolder& out, const StudyPoints& listed) {
  const OutputFolder folder(out.path(), kTakeTurns);
  folder.RequireFree(ReportNames(listed), FindEarlierReport(out.path(), listed).all());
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
  WriteRecord(folder, kRecord, {{"format_version", kRecordVersion}});
  // The copies stay out of the record, so that no later report removes them.
  const EarlierReport earlier = FindEarlierReport(out.path(), listed);
  for (const std::string& name : earlier.edited) KeepCopy(folder, name);
  folder.Commit(earlier.all());
}

}  // namespace deeppipe
