#include "launch/verdict/tuning.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "launch/verdict/kernels/measure.h"

namespace deeppipe::verdict {
namespace {

// Both back ends round their results to bf16, which is within 0.4% of each.
constexpr double kLargestError = 1e-2;

void Fail(Finding& finding, const std::string& fault) {
  finding.status = Status::kFailed;
  finding.detail += "; " + fault;
}

// A group that hangs or crashes keeps the lines that it has printed.
Finding MeasureGroups(Jobs& jobs, std::span<const std::string_view> groups) {
  Finding finding;
  for (size_t i = 0; i < groups.size(); ++i) {
    Words command = {ThisProgram(), "verdict", fmt::format("--measure={}", groups[i])};
    if (jobs.options().tiny) command.emplace_back("--tiny");
    const Ending& ending = jobs.Run(fmt::format("measure-{}", groups[i]), command,
                                    /*share=*/1 / static_cast<double>(groups.size() - i));
    std::istringstream lines(ending.output);
    for (std::string line; std::getline(lines, line);) {
      Measurement measurement = Measurement::parse(line, nullptr, /*allow_exceptions=*/false);
      if (measurement.is_object()) finding.table.push_back(std::move(measurement));
    }
    try {
      ending.Require();
    } catch (const std::runtime_error& error) {
      Fail(finding, fmt::format("{}: {}", groups[i], error.what()));
    }
  }
  return finding;
}

}  // namespace

Finding Ceilings(Jobs& jobs) {
  Finding finding = MeasureGroups(jobs, std::array{kCeilingsGroup});
  for (const Measurement& line : std::exchange(finding.table, {})) {
    finding.figures[line["ceiling"]] = line["value"];
  }
  Words figures;
  for (const auto& [name, value] : finding.figures)
    figures.push_back(fmt::format("{} {:.4g}", name, value));
  finding.detail.insert(0, fmt::format("{}", fmt::join(figures, ", ")));
  return finding;
}

Finding Kernels(Jobs& jobs) {
  const Finding ceilings = Ceilings(jobs);
  Finding finding = MeasureGroups(jobs, kKernelGroups);
  finding.detail.insert(0, fmt::format("{} kernels", finding.table.size()));
  for (Measurement& line : finding.table) {
    const std::string name = line["kernel"];
    // JSON has no NaN, so that arrives as null.
    if (!line["error"].is_number() || line["error"] > kLargestError) {
      Fail(finding, name + " differs from the CPU");
    }
    if (line["repeats"] != true) Fail(finding, name + " does not repeat its bits");
    if (ceilings.status != Status::kPassed) continue;
    const double floor =
        std::max({1e3 * line["gigaflops"].get<double>() / ceilings.figures.at("teraflops"),
                  1e3 * line["megabytes"].get<double>() / ceilings.figures.at("gb_per_second"),
                  ceilings.figures.at("launch_microseconds")});
    line["over_floor"] = line["microseconds"].get<double>() / floor;
  }
  return finding;
}

Finding Algorithms(Jobs& jobs) {
  Finding finding = MeasureGroups(jobs, std::array{kAlgorithmsGroup});
  double first = 0;
  double best = 0;
  for (const Measurement& line : finding.table) {
    first += line["first_microseconds"].get<double>();
    best += line["best_microseconds"].get<double>();
  }
  if (finding.table.empty()) return finding;
  finding.figures["gain"] = first / best;
  finding.detail.insert(
      0, fmt::format("over {} products, the best are {:.3f}x as fast as the heuristic's first",
                     finding.table.size(), first / best));
  return finding;
}

}  // namespace deeppipe::verdict
