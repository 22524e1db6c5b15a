// Writes the documents of one subset of a corpus, as they arrive.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "data/documents/number_file.h"

namespace deeppipe {

inline constexpr int kEndBytes = 8;
// It is set in the end of a conversation. Its first token is read and never predicted, and nothing
// is put before it.
inline constexpr uint64_t kConversationBit = uint64_t{1} << 63;

class DocumentWriter {
 public:
  // `stem` is the folder and the subset's name. `see` is given a hash of each document.
  DocumentWriter(std::string stem, const proto::CorpusInfo& info,
                 std::function<void(uint64_t)> see);

  // An end of sentence at a document's start is held back, in case nothing follows it.
  void Add(int32_t token);
  // Adds the token whatever it is. Unless it is `scored`, it is marked as having no loss.
  void AddExactly(int32_t token, bool scored);

  // Ends the document, with an end of sentence unless it has one. An empty one is only counted.
  void EndDocument();
  // Ends it as it stands. Its first token must have been marked.
  void EndConversation() { End(kConversationBit); }

  int64_t empty() const { return empty_; }
  int64_t tokens() const { return tokens_.size(); }
  int64_t marked() const { return marked_; }
  int64_t documents() const { return ends_.size(); }
  int64_t longest() const { return longest_; }

  std::vector<proto::CorpusManifest::File> Finish() &&;

 private:
  void End(uint64_t flags);
  void FlushMarks(int64_t bytes);

  std::string stem_;
  NumberWriter tokens_;
  NumberWriter ends_;
  std::optional<NumberWriter> marks_;  // A bit for each token. It begins with the first mark.
  uint64_t open_marks_ = 0;            // The byte that comes after those in the file.
  int64_t marked_ = 0;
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
