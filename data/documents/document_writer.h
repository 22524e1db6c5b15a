// Writes the documents of one subset of a corpus, as they arrive.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "data/documents/number_file.h"
#include "data/vocabulary.h"

namespace deeppipe {

inline constexpr int kEndBytes = 8;

class DocumentWriter {
 public:
  // `stem` is the folder and the subset's name.
  DocumentWriter(const std::string& stem, const proto::CorpusInfo& info)
      : tokens_(stem + ".tokens", TokenBytes(info.vocab_size())),
        ends_(stem + ".ends", kEndBytes),
        eos_(info.eos_id()) {}

  void Add(int32_t token) { tokens_.Add(last_ = token); }
  // Ends the document, with an end of sentence unless it has one. It does nothing if the document
  // has no tokens.
  void EndDocument() {
    if (tokens() == start_) return;
    if (last_ != eos_) Add(eos_);
    longest_ = std::max(longest_, tokens() - start_);
    ends_.Add(start_ = tokens());
  }

  int64_t tokens() const { return tokens_.size(); }
  int64_t documents() const { return ends_.size(); }
  int64_t longest() const { return longest_; }

  std::vector<proto::CorpusManifest::File> Finish() && {
    return {std::move(tokens_).Finish(), std::move(ends_).Finish()};
  }

 private:
  NumberWriter tokens_;
  NumberWriter ends_;
  int32_t eos_;
  int32_t last_ = 0;
  int64_t start_ = 0;
  int64_t longest_ = 0;
};

}  // namespace deeppipe
