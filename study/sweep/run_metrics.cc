#include "study/sweep/run_metrics.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

namespace deeppipe {

proto::TrialResult ReadRunMetrics(const std::filesystem::path& run, int warmup_steps) {
  proto::TrialResult result;
  std::map<std::string, std::vector<double>> series = {
      {"step_seconds", {}}, {"tokens_per_second", {}}, {"bubble", {}}, {"mfu", {}}};
  nlohmann::json last;
  std::ifstream lines(run / "metrics.jsonl");
  for (std::string line; std::getline(lines, line);) {
    last = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!last.is_object()) throw std::runtime_error(run.string() + " has damaged metrics");
    for (auto& [key, values] : series) values.push_back(last.value(key, 0.0));
    result.set_seconds(result.seconds() + series.at("step_seconds").back());
    result.set_tokens(result.tokens() + last.value("target_tokens", int64_t{0}));
  }
  if (last.is_null()) throw std::runtime_error(run.string() + " has no timed step");

  const auto sorted = [&](const char* key) {
    const std::span all(series.at(key));
    const std::span timed = all.subspan(std::min<size_t>(warmup_steps, all.size() - 1));
    std::ranges::sort(timed);
    return timed;
  };
  const auto median = [&](const char* key) {
    const std::span<double> values = sorted(key);
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
  };
  proto::StepFigures& step = *result.mutable_measured();
  step.set_peak_bytes(last.value("memory_bytes", int64_t{0}));
  step.set_step_seconds(median("step_seconds"));
  step.set_least_step_seconds(sorted("step_seconds").front());
  step.set_most_step_seconds(sorted("step_seconds").back());
  step.set_tokens_per_second(median("tokens_per_second"));
  step.set_bubble(median("bubble"));
  step.set_mfu(median("mfu"));
  for (const char* key :
       {"valid_nll", "valid_nll_baseline", "source_gain", "valid_bleu", "valid_bits_per_byte"}) {
    if (!last[key].is_number()) continue;
    proto::TrialResult::GetReflection()->SetDouble(
        &result, proto::TrialResult::descriptor()->FindFieldByName(key), last[key]);
  }
  return result;
}

}  // namespace deeppipe
