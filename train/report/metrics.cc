#include "train/report/metrics.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// A crash may also have cut the last line short.
fs::path TruncatedAfter(const fs::path& path, int64_t last_step) {
  std::ifstream file(path);
  if (!file) return path;
  uintmax_t kept_bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    const auto entry = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (entry.is_object() && entry.value("step", nlohmann::json()) > last_step) break;
    kept_bytes += line.size() + 1;
  }
  fs::resize_file(path, kept_bytes);
  return path;
}

}  // namespace

AppendedFile OpenStepLines(const fs::path& path, int64_t last_step) {
  return AppendedFile(TruncatedAfter(path, last_step));
}

MetricsFiles::MetricsFiles(const fs::path& run, int64_t last_step)
    : lines_(OpenStepLines(run / "metrics.jsonl", last_step)),
      events_(run / "tensorboard", last_step + 1) {}

void MetricsFiles::Append(const StepMetrics& metrics) {
  nlohmann::ordered_json line = {
      {"step", metrics.step},
      {"epoch", metrics.epoch},
      {"loss", metrics.loss},
      {"nll", metrics.nll},
      {"grad_norm", metrics.grad_norm},
      {"lr", metrics.lr},
      {"source_tokens", metrics.source_tokens},
      {"target_tokens", metrics.target_tokens},
      {"step_seconds", metrics.step_seconds},
      {"bubble", metrics.bubble},
      {"tokens_per_second", static_cast<double>(metrics.target_tokens) / metrics.step_seconds},
      {"mfu", metrics.mfu},
      {"memory_bytes", metrics.memory_bytes},
      {"busy_seconds", metrics.busy_seconds}};
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.nll_baseline) line["nll_baseline"] = *metrics.nll_baseline;
  if (const std::optional<Validation>& valid = metrics.validation) {
    line["valid_nll"] = valid->nll;
    if (valid->nll_baseline) line["valid_nll_baseline"] = *valid->nll_baseline;
    if (valid->source_gain) line["source_gain"] = *valid->source_gain;
    for (const auto& [pair, nll] : valid->nll_by_pair) line["valid_nll_by_pair"][pair] = nll;
  }
  lines_.Append(line.dump() + "\n");

  // A tag is a number's path in the line: "loss", or "busy_seconds/3".
  line.erase("step");
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& [key, field] : line.items()) {
    if (field.is_number()) scalars.emplace_back(key, field);
    if (!field.is_structured()) continue;
    for (const auto& item : field.items())
      scalars.emplace_back(key + "/" + item.key(), item.value());
  }
  events_.Append(metrics.step, scalars);
}

}  // namespace deeppipe
