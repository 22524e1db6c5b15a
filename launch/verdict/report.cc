#include "launch/verdict/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "launch/version.h"
#include "runtime/io/files.h"

namespace deeppipe::verdict {
namespace {

constexpr int kFormatVersion = 1;

std::string_view NameOf(Status status) {
  constexpr std::array kNames = {"passed", "failed", "skipped"};
  return kNames.at(static_cast<size_t>(status));
}

FileNames Files() { return {"verdict.txt", "verdict.json"}; }

std::string CellOf(const Measurement& line, const std::string& column) {
  const Measurement value = line.value(column, Measurement(""));
  if (value.is_number_float()) return fmt::format("{:.4g}", value.get<double>());
  return value.is_string() ? value.get<std::string>() : value.dump();
}

// The first line names the columns.
std::string Columns(const std::vector<Measurement>& table) {
  std::vector<std::string> lines(table.size() + 1);
  for (const auto& column : table.front().items()) {
    const size_t start = std::ranges::max(lines, {}, &std::string::size).size() + 2;
    for (size_t i = 0; i < lines.size(); ++i) {
      lines[i].resize(start, ' ');
      lines[i] += i == 0 ? column.key() : CellOf(table[i - 1], column.key());
    }
  }
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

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
  std::string table;
  for (const auto& [part, finding, seconds] : rows_) {
    if (!finding.table.empty()) table += fmt::format("{}\n{}\n", part, Columns(finding.table));
  }
  table += "part        result   seconds  detail\n";
  for (const auto& [part, finding, seconds] : rows_) {
    table += fmt::format("{:<11} {:<8} {:>7.0f}  {}\n", part, NameOf(finding.status), seconds,
                         finding.detail);
  }
  return table + fmt::format("\n{}: {} passed, {} failed, {} skipped\n",
                             clean() ? "clean" : "not clean", Count(Status::kPassed),
                             Count(Status::kFailed), Count(Status::kSkipped));
}

std::string Report::Json() const {
  nlohmann::ordered_json json = {
      {"format_version", kFormatVersion}, {"clean", clean()}, {"kernels_sha256", KernelsHash()}};
  // The sustained figure comes later, and so replaces the brief one.
  for (const auto& [part, finding, seconds] : rows_) {
    if ((part == "benchmark" || part == "headline") && finding.figures.contains("mfu")) {
      json["mfu"] = finding.figures.at("mfu");
    }
  }
  for (const auto& [part, finding, seconds] : rows_) {
    json["parts"].push_back({{"name", part},
                             {"result", NameOf(finding.status)},
                             {"seconds", seconds},
                             {"detail", finding.detail},
                             {"figures", finding.figures}});
    if (!finding.table.empty()) json["parts"].back()["table"] = finding.table;
  }
  // A detail may quote any bytes of a log.
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace deeppipe::verdict
