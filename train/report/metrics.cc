#include "train/report/metrics.h"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

using Json = nlohmann::ordered_json;

std::optional<int64_t> StepOf(const std::string& line) {
  const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!entry.is_object() || !entry.value("step", Json()).is_number_integer()) return std::nullopt;
  return entry["step"].get<int64_t>();
}

void AddFigures(const Validation& valid, Json& line) {
  line["valid_nll"] = valid.nll;
  line["valid_tokens"] = valid.tokens;
  for (const std::optional<double> nll : valid.nll_by_data)
    line["valid_nll_by_data"].push_back(nll ? Json(*nll) : Json());
  if (valid.nll_baseline) line["valid_nll_baseline"] = *valid.nll_baseline;
  if (valid.perplexity) line["valid_perplexity"] = *valid.perplexity;
  if (valid.bits_per_byte) line["valid_bits_per_byte"] = *valid.bits_per_byte;
  if (valid.source_gain) line["source_gain"] = *valid.source_gain;
  for (const auto& [pair, nll] : valid.nll_by_pair) line["valid_nll_by_pair"][pair] = nll;
  if (const auto chrf = valid.chrf()) line["valid_chrf"] = *chrf;
  if (const auto bleu = valid.bleu()) line["valid_bleu"] = *bleu;
  if (valid.translations.empty()) return;
  for (const auto& [source, translation, reference] : valid.translations.front().samples) {
    line["valid_samples"].push_back(
        {{"source", source}, {"translation", translation}, {"reference", reference}});
  }
  if (valid.translations.size() < 2) return;
  for (const TranslationQuality& one : valid.translations) {
    line["valid_chrf_by_pair"][one.pair] = one.chrf;
    if (one.bleu) line["valid_bleu_by_pair"][one.pair] = *one.bleu;
  }
}

template <typename Figure>
std::optional<double> MeanOf(const std::vector<TranslationQuality>& translations, Figure figure) {
  double sum = 0;
  int count = 0;
  for (const TranslationQuality& one : translations) {
    const std::optional<double> own = one.*figure;
    sum += own.value_or(0);
    count += own ? 1 : 0;
  }
  return count == 0 ? std::nullopt : std::optional(sum / count);
}

// A tag is a number's path in the line: "loss", or "busy_seconds/3".
std::vector<std::pair<std::string, double>> ScalarsOf(const Json& line) {
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& [key, field] : line.items()) {
    if (field.is_number() && key != "step") scalars.emplace_back(key, field);
    if (!field.is_structured()) continue;
    for (const auto& item : field.items()) {
      if (item.value().is_number()) scalars.emplace_back(key + "/" + item.key(), item.value());
    }
  }
  return scalars;
}

}  // namespace

std::optional<double> Validation::chrf() const {
  return MeanOf(translations, &TranslationQuality::chrf);
}
std::optional<double> Validation::bleu() const {
  return MeanOf(translations, &TranslationQuality::bleu);
}

std::string ValidationJson(int64_t step, const Validation& validation) {
  Json line = {{"step", step}};
  AddFigures(validation, line);
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The cut comes after the line of the latest step that stays, so that a stray line before it cannot
// take true ones with it. A crash may also have left the last line unfinished.
void DropLaterSteps(const fs::path& path, int64_t last_step) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return;
  std::ifstream file(path);
  uintmax_t bytes = 0;
  uintmax_t kept_bytes = 0;
  int64_t latest = 0;
  std::string other_lines;  // After the cut.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    bytes += line.size() + 1;
    const std::optional<int64_t> step = StepOf(line);
    if (!step) other_lines += line + "\n";
    if (!step || *step > last_step || *step < latest) continue;
    latest = *step;
    kept_bytes = bytes;
    other_lines.clear();
  }
  fs::resize_file(path, kept_bytes);
  AppendedFile(path).Append(other_lines);
}

MetricsFiles::MetricsFiles(const fs::path& run, int64_t last_step)
    : path_(run / "metrics.jsonl"), events_(run / "tensorboard", last_step + 1) {
  DropLaterSteps(path_, last_step);
  lines_.emplace(path_);
}

// TensorBoard reads text as Markdown, where an indented line stays as it is.
void MetricsFiles::ShowSamples(int64_t step, const Validation& validation) {
  for (const TranslationQuality& one : validation.translations) {
    std::string text;
    for (const auto& [source, translation, reference] : one.samples) {
      text += fmt::format("    Source     {}\n    Model      {}\n    Reference  {}\n\n", source,
                          translation, reference);
    }
    events_.AppendText(step, "translations/" + one.pair, text);
  }
}

void MetricsFiles::AddValidation(int64_t step, const Validation& validation) {
  Json figures;
  AddFigures(validation, figures);
  events_.Append(step, ScalarsOf(figures));
  ShowSamples(step, validation);
  std::ifstream before(path_);
  AtomicFile after(path_);
  for (std::string line; std::getline(before, line);) {
    if (StepOf(line) == step) {
      Json entry = Json::parse(line);
      entry.update(figures);
      line = entry.dump(-1, ' ', false, Json::error_handler_t::replace);
    }
    after.Write(line + "\n");
  }
  after.Commit();
  lines_.emplace(path_);
}

void MetricsFiles::Append(const StepMetrics& metrics) {
  Json line = {
      {"step", metrics.step},
      {"epoch", metrics.epoch},
      {"loss", metrics.loss},
      {"nll", metrics.nll},
      {"grad_norm", metrics.grad_norm},
      {"lr", metrics.lr},
      {"source_tokens", metrics.source_tokens},
      {"target_tokens", metrics.target_tokens},
      {"tokens_by_data", metrics.tokens_by_data},
      {"step_seconds", metrics.step_seconds},
      {"bubble", metrics.bubble},
      {"tokens_per_second", static_cast<double>(metrics.target_tokens) / metrics.step_seconds},
      {"mfu", metrics.mfu},
      {"memory_bytes", metrics.memory_bytes},
      {"busy_seconds", metrics.busy_seconds}};
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.nll_baseline) line["nll_baseline"] = *metrics.nll_baseline;
  if (metrics.initial_valid_nll) line["initial_valid_nll"] = *metrics.initial_valid_nll;
  if (metrics.validation) AddFigures(*metrics.validation, line);
  for (const KeyChange& change : metrics.changed_keys) {
    line["changed_keys"][change.key] = {{"from", change.before}, {"to", change.after}};
  }
  lines_->Append(line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
  events_.Append(metrics.step, ScalarsOf(line));
  if (metrics.validation) ShowSamples(metrics.step, *metrics.validation);
}

}  // namespace deeppipe
