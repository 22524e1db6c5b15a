#include "launch/verdict/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/io/files.h"

namespace deeppipe::verdict {
namespace {

constexpr int kFormatVersion = 1;

std::string_view NameOf(Status status) {
  constexpr std::array kNames = {"passed", "failed", "skipped"};
  return kNames.at(static_cast<size_t>(status));
}

FileNames Files() { return {"verdict.txt", "verdict.json"}; }

}  // namespace

void Report::WriteTo(const std::filesystem::path& folder) {
  folder_.emplace(folder);
  const auto earlier = nlohmann::json::parse(std::ifstream(folder / "verdict.json"), nullptr,
                                             /*allow_exceptions=*/false);
  if (!earlier.contains("format_version") || !earlier.contains("parts"))
    folder_->RequireFree(Files());
}

void Report::Set(std::string_view part, Finding finding, double seconds) {
  auto row = std::ranges::find(rows_, part, &Row::part);
  if (row == rows_.end()) row = rows_.emplace(row);
  *row = {part, std::move(finding), seconds};
  if (!folder_) return;
  WriteFile(folder_->Draft() / "verdict.txt", Table());
  WriteFile(folder_->Draft() / "verdict.json", Json());
  folder_->Commit(Files());
}

int Report::Count(Status status) const {
  return static_cast<int>(
      std::ranges::count(rows_, status, [](const Row& row) { return row.finding.status; }));
}

std::string Report::Table() const {
  std::string table = "part        result   seconds  detail\n";
  for (const auto& [part, finding, seconds] : rows_) {
    table += fmt::format("{:<11} {:<8} {:>7.0f}  {}\n", part, NameOf(finding.status), seconds,
                         finding.detail);
  }
  return table + fmt::format("\n{}: {} passed, {} failed, {} skipped\n",
                             clean() ? "clean" : "not clean", Count(Status::kPassed),
                             Count(Status::kFailed), Count(Status::kSkipped));
}

std::string Report::Json() const {
  nlohmann::json json = {{"format_version", kFormatVersion}, {"clean", clean()}};
  for (const auto& [part, finding, seconds] : rows_) {
    json["parts"].push_back({{"name", part},
                             {"result", NameOf(finding.status)},
                             {"seconds", seconds},
                             {"detail", finding.detail},
                             {"figures", finding.figures}});
  }
  // A detail may quote any bytes of a log.
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace deeppipe::verdict
