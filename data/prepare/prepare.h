// Turns raw text into a prepared corpus. It reads the text twice, first to take a sample for the
// vocabulary, and then to encode every pair.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/prepare/pair_report.h"
#include "data/prepare/sources.h"
#include "proto/corpus.pb.h"
#include "runtime/function_ref.h"

namespace deeppipe {

struct PrepareOptions {
  SourceOptions sources;
  std::filesystem::path out;
  std::filesystem::path spm;  // The user's own model. Without it, one is learnt.
  bool overwrite = false;     // Whether a different corpus in `out` may be replaced.
  int vocab_size = 8000;
  int max_pieces = 1024;          // A pair with a longer side is dropped.
  std::optional<int> sample_mib;  // Of text, to learn the vocabulary from.

  // The time goes with the sample, and a small vocabulary is no better for a large one.
  int64_t SampleBytes() const {
    return int64_t{sample_mib.value_or(std::clamp(vocab_size / 500, 4, 32))} << 20;
  }
};

struct PreparedCorpus {
  proto::CorpusInfo info;
  std::vector<PairReport> reports;
};

// Both throw UserError for a number that is out of range.
void CheckOptions(const PrepareOptions& options);
void NoteVocabularySize(const PrepareOptions& options, int size,
                        FunctionRef<void(const std::string&)> tell);

// `tell` is given progress and notes, a line at a time. Throws UserError.
PreparedCorpus PrepareCorpus(const PrepareOptions& options,
                             FunctionRef<void(const std::string&)> tell);

}  // namespace deeppipe
