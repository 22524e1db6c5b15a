// Writes the documents of one subset of a corpus, as they arrive.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "data/documents/number_file.h"
#include "data/vocabulary.h"

namespace deeppipe {

inline constexpr int kEndBytes = 8;

class DocumentWriter {
 public:
  // `stem` is the folder and the subset's name. `see` is given a hash of each document.
  DocumentWriter(const std::string& stem, const proto::CorpusInfo& info,
                 std::function<void(uint64_t)> see)
      : tokens_(stem + ".tokens", TokenBytes(info.vocab_size())),
        ends_(stem + ".ends", kEndBytes),
        eos_(info.eos_id()),
        see_(std::move(see)) {}

  // An end of sentence at a document's start is held back, in case nothing follows it.
  void Add(int32_t token) {
    if (token == eos_ && tokens() == start_ && !std::exchange(holds_eos_, true)) return;
    if (std::exchange(holds_eos_, false)) Write(eos_);
    Write(token);
  }

  // Ends the document, with an end of sentence unless it has one. An empty one is only counted.
  void EndDocument() {
    holds_eos_ = false;
    if (tokens() == start_) {
      ++empty_;
      return;
    }
    if (last_ != eos_) Write(eos_);
    longest_ = std::max(longest_, tokens() - start_);
    ends_.Add(start_ = tokens());
    see_(std::exchange(fingerprint_, 0));
  }

  int64_t empty() const { return empty_; }
  int64_t tokens() const { return tokens_.size(); }
  int64_t documents() const { return ends_.size(); }
  int64_t longest() const { return longest_; }

  std::vector<proto::CorpusManifest::File> Finish() && {
    return {std::move(tokens_).Finish(), std::move(ends_).Finish()};
  }

 private:
  void Write(int32_t token) {
    tokens_.Add(last_ = token);
    fingerprint_ = (fingerprint_ + token + 1) * 0x9E3779B97F4A7C15;
  }

  NumberWriter tokens_;
  NumberWriter ends_;
  int32_t eos_;
  std::function<void(uint64_t)> see_;
  bool holds_eos_ = false;
  int32_t last_ = 0;
  uint64_t fingerprint_ = 0;
  int64_t empty_ = 0;
  int64_t start_ = 0;
  int64_t longest_ = 0;
};

}  // namespace deeppipe
