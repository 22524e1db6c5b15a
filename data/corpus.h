// A prepared corpus, opened for training.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/directions.h"
#include "data/examples.h"
#include "data/mixture.h"
#include "proto/corpus.pb.h"

namespace deeppipe {

struct Corpus {
  proto::CorpusInfo info;
  // The bytes of the SentencePiece model. Synthetic data and token files have none.
  std::string spm_model;
  std::unique_ptr<Examples> train;
  std::unique_ptr<Examples> valid;                // Null when nothing is held out.
  std::vector<StoredDirection> train_directions;  // Synthetic data has none.
  std::vector<StoredDirection> valid_directions;
  uint64_t valid_fingerprint = 0;  // Differs when the validation examples do.
  // By place in `valid`, the targets whose text their pieces do not give back.
  std::map<int64_t, std::string> valid_references;
  int64_t valid_bytes = 0;  // Of the validation documents' text, if that is known.

  // Null unless it is several corpora.
  const Mixture* mixture() const { return dynamic_cast<const Mixture*>(train.get()); }
  bool synthetic() const { return train_directions.empty(); }
};

// Throws UserError if the folder is missing, damaged or of a newer version. Given what a trained
// model knows of its data, the corpus has that model's tags and special ids. Documents are cut into
// windows of `window` tokens.
inline constexpr int kUsualWindow = 2048;
Corpus OpenCorpus(const std::filesystem::path& folder, const proto::CorpusInfo* model = nullptr,
                  int window = kUsualWindow);

// Random tokens with the lengths of real sentences, for timing. Every pair fits `max_tokens`.
// If `length` is not 0, every side has that many tokens instead.
Corpus SyntheticCorpus(int vocab_size, bool parallel, int max_tokens, int length = 0);

}  // namespace deeppipe
