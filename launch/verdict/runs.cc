#include "launch/verdict/runs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "launch/verdict/jobs.h"
#include "runtime/io/files.h"
#include "store/safetensors.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

// A tensor counts as having at least this share of the whole gradient's norm. A key's bias has no
// gradient but rounding errors.
constexpr double kLeastShare = 1e-3;

std::string GradientBytes(const fs::path& run) {
  return ReadFile(Jobs::GradientsOf(run), int64_t{1} << 32);
}

void CompareGradients(SafetensorsReader actual, SafetensorsReader expected, Differences& result) {
  std::vector<std::pair<double, double>> squares;  // Of each tensor's error, and of itself.
  double all_errors = 0;
  double all_values = 0;
  for (const std::string& name : expected.Names()) {
    const NamedShape tensor = {.name = name, .shape = expected.ShapeOf(name)};
    const std::vector<float> ours = actual.Read(tensor);
    const std::vector<float> theirs = expected.Read(tensor);
    auto& [errors, values] = squares.emplace_back();
    for (size_t i = 0; i < theirs.size(); ++i) {
      const double value = theirs[i];
      const double error = ours[i] - value;
      errors += error * error;
      values += value * value;
    }
    all_errors += errors;
    all_values += values;
  }
  result.gradient = std::sqrt(all_errors / all_values);
  for (const auto& [errors, values] : squares) {
    const double norm = std::max(std::sqrt(values), kLeastShare * std::sqrt(all_values));
    result.worst_tensor = std::max(result.worst_tensor, std::sqrt(errors) / norm);
  }
}

}  // namespace

std::vector<Step> ReadSteps(const fs::path& run) {
  std::vector<Step> steps;
  std::ifstream file(run / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    const auto step = nlohmann::json::parse(line);
    if (!step.at("loss").is_number() || !step.at("grad_norm").is_number()) {
      throw std::runtime_error(
          fmt::format("step {} of {} is not finite", steps.size() + 1, run.string()));
    }
    steps.push_back({step["loss"], step["grad_norm"], step.at("source_tokens"),
                     step.at("target_tokens"), step.at("step_seconds")});
  }
  if (steps.empty()) throw std::runtime_error(fmt::format("{} has no steps", run.string()));
  return steps;
}

Measurement LastMetrics(const fs::path& run) {
  std::ifstream file(run / "metrics.jsonl");
  std::string last;
  for (std::string line; std::getline(file, line);) last = line;
  return Measurement::parse(last);
}

Differences Compare(const fs::path& run, const fs::path& reference) {
  const std::vector<Step> actual = ReadSteps(run);
  const std::vector<Step> expected = ReadSteps(reference);
  Differences result;
  for (size_t i = 0; i < expected.size(); ++i) {
    result.loss = std::max(result.loss, std::abs(actual.at(i).loss / expected[i].loss - 1));
  }
  CompareGradients(SafetensorsReader(Jobs::GradientsOf(run)),
                   SafetensorsReader(Jobs::GradientsOf(reference)), result);
  return result;
}

Finding Closeness(std::string_view what, const Differences& differences) {
  const bool close = differences.loss <= 1e-4 && differences.worst_tensor <= 1e-4;
  return {close ? Status::kPassed : Status::kFailed,
          fmt::format("{}: loss {:.0e} and worst tensor's gradient {:.0e} (limits 1e-4)", what,
                      differences.loss, differences.worst_tensor),
          {{"loss_error", differences.loss}, {"gradient_error", differences.worst_tensor}}};
}

void RequireEqualBits(const fs::path& run, const fs::path& reference) {
  const auto equal = [](const Step& a, const Step& b) {
    return a.loss == b.loss && a.grad_norm == b.grad_norm;
  };
  if (std::ranges::equal(ReadSteps(run), ReadSteps(reference), equal) &&
      GradientBytes(run) == GradientBytes(reference)) {
    return;
  }
  const Differences differences = Compare(run, reference);
  throw std::runtime_error(fmt::format("{} differs from {}: loss by {:.1e}, gradient by {:.1e}",
                                       run.string(), reference.string(), differences.loss,
                                       differences.gradient));
}

}  // namespace deeppipe::verdict
