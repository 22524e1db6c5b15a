// What a step measured, and the files that record it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/io/files.h"
#include "store/stored_config.h"
#include "train/report/tensorboard.h"

namespace deeppipe {

// How well one direction's validation text was translated.
struct TranslationQuality {
  struct Sample {
    std::string source;
    std::string translation;
    std::string reference;
  };
  std::string pair;  // As "de-en".
  double chrf = 0;
  std::optional<double> bleu;  // If its tokeniser suits the language.
  std::vector<Sample> samples;
};

// The losses are in nats per target token.
struct Validation {
  double nll = 0;
  int64_t tokens = 0;
  std::optional<double> nll_baseline;   // The piece counts'.
  std::optional<double> source_gain;    // How much worse a translator does with the wrong sources.
  std::optional<double> perplexity;     // Of a language model.
  std::optional<double> bits_per_byte;  // Of documents whose text is known.
  std::vector<std::pair<std::string, double>> nll_by_pair;  // If there are several.
  std::vector<std::optional<double>> nll_by_data;           // For each corpus of a mixture.
  std::vector<TranslationQuality> translations;             // Empty unless validation translates.

  // Means over the directions that have them.
  std::optional<double> chrf() const;
  std::optional<double> bleu() const;
};

struct StepMetrics {
  int64_t step = 0;
  int64_t epoch = 0;  // From 1.
  double loss = 0;
  double nll = 0;
  std::optional<double> nll_baseline;  // The piece counts'. Synthetic data has none.
  double grad_norm = 0;
  double lr = 0;
  int64_t source_tokens = 0;
  int64_t target_tokens = 0;
  std::vector<int64_t> tokens_by_data;
  double step_seconds = 0;
  double bubble = 0;
  double mfu = 0;
  int64_t memory_bytes = 0;          // The most that any rank has used.
  std::vector<double> busy_seconds;  // By rank.
  bool skipped = false;              // The gradient was not finite.
  std::optional<Validation> validation;
  std::optional<double> initial_valid_nll;  // On step 1, that of the stored weights before it.
  std::vector<KeyChange> changed_keys;      // By the resume that this step is the first of.
};

// One line, with the step and the figures under the names that metrics.jsonl has.
std::string ValidationJson(int64_t step, const Validation& validation);

// Takes the steps after `last_step`, which a resumed run writes again, off a file of JSON lines.
void DropLaterSteps(const std::filesystem::path& path, int64_t last_step);

// metrics.jsonl, and the same figures for TensorBoard.
class MetricsFiles {
 public:
  MetricsFiles(const std::filesystem::path& run, int64_t last_step);

  void Append(const StepMetrics& metrics);
  // Adds a validation to a step whose line an earlier job wrote.
  void AddValidation(int64_t step, const Validation& validation);
  void Sync() { lines_->Sync(); }

 private:
  void ShowSamples(int64_t step, const Validation& validation);

  std::filesystem::path path_;
  std::optional<AppendedFile> lines_;
  EventFile events_;
};

}  // namespace deeppipe
