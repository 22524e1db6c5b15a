// Stored documents, cut into windows of one length.
//
// Each document is cut from its start, so only its last window can be short. That is its tail. As
// examples, the windows come in order. Training takes them as rows of equal length instead: each
// full window is a row, and the tails, laid end to end, are cut into the other rows.
// Documents with prompts are not taken so, since a cut would part an answer from its question.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/batching/microbatch.h"
#include "data/documents/number_file.h"
#include "runtime/function_ref.h"

namespace deeppipe {

// The constructor and the methods throw UserError for a damaged file.
class Windows final : public Examples {
 public:
  struct Stretch {
    int64_t first = 0;
    int64_t count = 0;
  };
  using Files = google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>;

  Windows(const std::filesystem::path& folder, const Files& files, const proto::CorpusInfo& info,
          int length);

  int64_t size() const override { return total_.windows; }
  ExampleLengths Lengths(int64_t index) const override;
  void AppendTo(int64_t index, Example& example) const override;
  int LengthBound() const override { return longest_; }

  int length() const { return length_; }
  // Those that are predicted in an epoch.
  int64_t tokens() const { return total_.targets; }
  // Those of them that have a loss.
  int64_t scored_tokens() const { return tokens() - marked_ + total_.conversations; }
  bool has_prompts() const { return marks_.has_value(); }
  // The documents that are longer than a window.
  int64_t cut_documents() const { return cut_documents_; }
  // Appends some of a row's tokens, as one example for each document that they are from.
  void AppendRow(int64_t row, Stretch part, Microbatch& microbatch) const;

 private:
  // What the documents before one add up to.
  struct Counts {
    int64_t tokens = 0;
    int64_t targets = 0;  // Without the tokens that only open their documents.
    int64_t conversations = 0;
    int64_t windows = 0;
    int64_t full_windows = 0;
    int64_t tail_tokens = 0;
  };
  using Count = int64_t Counts::*;
  // Is given the counts before a document and after it, and returns whether to go on.
  using Visit = FunctionRef<bool(const Counts&, const Counts&)>;

  bool StartsWithOpener(int64_t document_start) const;
  void CheckStart(const Counts& before, const Counts& after) const;
  static int64_t FirstTarget(const Counts& before, const Counts& after) {
    return after.tokens - (after.targets - before.targets);
  }
  void AppendMarks(Stretch stretch, Example& example) const;
  void Scan(int64_t group, Counts counts, Visit visit) const;
  // Scans from the document in which `count` passes `value`.
  void ScanFrom(Count count, int64_t value, Visit visit) const;
  void Append(int64_t document_start, Stretch stretch, Example& example) const;

  NumberFile tokens_;
  NumberFile ends_;
  std::optional<NumberFile> marks_;
  int64_t marked_ = 0;
  int vocab_size_;
  int32_t opener_;
  bool has_bos_;  // Whether that is another token than the end of sentence.
  // It is 1 if each document but a conversation was stored with the model's start of text, which is
  // then never a target.
  int own_openers_ = 0;
  int length_;
  int longest_ = 0;
  int64_t cut_documents_ = 0;
  std::vector<Counts> before_groups_;  // Memory is spent only on every few documents.
  Counts total_;
};

}  // namespace deeppipe
