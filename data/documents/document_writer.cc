#include "data/documents/document_writer.h"

#include <algorithm>
#include <utility>

#include "data/vocabulary.h"
#include "runtime/tensor.h"

namespace deeppipe {

DocumentWriter::DocumentWriter(std::string stem, const proto::CorpusInfo& info,
                               std::function<void(uint64_t)> see)
    : stem_(std::move(stem)),
      tokens_(stem_ + ".tokens", TokenBytes(info.vocab_size())),
      ends_(stem_ + ".ends", kEndBytes),
      eos_(info.eos_id()),
      see_(std::move(see)) {}

void DocumentWriter::Add(int32_t token) {
  if (token == eos_ && tokens() == start_ && !std::exchange(holds_eos_, true)) return;
  if (std::exchange(holds_eos_, false)) AddExactly(eos_, true);
  AddExactly(token, true);
}

void DocumentWriter::AddExactly(int32_t token, bool scored) {
  if (!scored) {
    if (!marks_) marks_.emplace(stem_ + ".marks", 1);
    FlushMarks(tokens() / 8);
    open_marks_ |= uint64_t{1} << tokens() % 8;
    ++marked_;
  }
  tokens_.Add(last_ = token);
  fingerprint_ = (fingerprint_ + token + 1) * 0x9E3779B97F4A7C15;
}

void DocumentWriter::FlushMarks(int64_t bytes) {
  while (marks_->size() < bytes) marks_->Add(std::exchange(open_marks_, 0));
}

void DocumentWriter::EndDocument() {
  holds_eos_ = false;
  if (tokens() == start_) {
    ++empty_;
    return;
  }
  if (last_ != eos_) AddExactly(eos_, true);
  End(0);
}

void DocumentWriter::End(uint64_t flags) {
  longest_ = std::max(longest_, tokens() - start_);
  start_ = tokens();
  ends_.Add(start_ | flags);
  see_(std::exchange(fingerprint_, 0));
}

std::vector<proto::CorpusManifest::File> DocumentWriter::Finish() && {
  if (marks_) FlushMarks(CeilDiv(tokens(), 8));
  std::vector files = {std::move(tokens_).Finish(), std::move(ends_).Finish()};
  if (marks_) files.emplace_back(std::move(*marks_).Finish()).set_marked(marked_);
  return files;
}

}  // namespace deeppipe
