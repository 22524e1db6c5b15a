#include "data/documents/windows.h"

#include <algorithm>
#include <array>
#include <utility>

#include "data/documents/document_writer.h"
#include "data/special_ids.h"
#include "data/vocabulary.h"
#include "runtime/error.h"
#include "runtime/tensor.h"

namespace deeppipe {
namespace {

constexpr int64_t kGroupDocuments = 512;
constexpr int64_t kReadTokens = 2048;
// This finds any damage to a small corpus before step 1, and does not hold up a large one.
constexpr int64_t kTokensCheckedOnOpening = 1 << 25;

}  // namespace

Windows::Windows(const std::filesystem::path& folder, const Files& files,
                 const proto::CorpusInfo& info, int length)
    : tokens_(folder, files[0], TokenBytes(info.vocab_size())),
      ends_(folder, files[1], kEndBytes),
      vocab_size_(info.vocab_size()),
      opener_(OpenerOf(info)),
      has_bos_(opener_ != info.eos_id()),
      length_(length) {
  constexpr int64_t kDocumentsInMemory = 1 << 22;
  constexpr int64_t kStartsCheckedOnOpening = 4096;
  if (files.size() > 2) {
    marks_.emplace(folder, files[2], 1);
    marked_ = files[2].marked();
  }
  Scan(0, {}, [&](const Counts& before, const Counts& after) {
    if (after.conversations > before.conversations) return has_bos_;
    if (has_bos_ && StartsWithOpener(before.tokens)) own_openers_ = 1;
    return false;
  });
  int64_t document = 0;
  Scan(0, {}, [&](const Counts& before, const Counts& after) {
    if (document % kDocumentsInMemory == 0) ends_.Release();
    if (document < kStartsCheckedOnOpening || document % kGroupDocuments == 0)
      CheckStart(before, after);
    if (document++ % kGroupDocuments == 0) before_groups_.push_back(before);
    const int64_t own = after.targets - before.targets;
    if (own > length) ++cut_documents_;
    longest_ = static_cast<int>(std::clamp<int64_t>(own, longest_, length));
    total_ = after;
    return true;
  });
  if (total_.tokens != tokens_.size()) ends_.Damaged("its documents leave out some tokens");
  Example unused;
  for (int64_t first = 0; first < std::min(tokens_.size(), kTokensCheckedOnOpening);
       first += kReadTokens) {
    unused.Clear();
    Append(first, {first, std::min(kReadTokens, tokens_.size() - first)}, unused);
  }
  tokens_.Release();
  ends_.Release();
}

bool Windows::StartsWithOpener(int64_t document_start) const {
  uint64_t first = 0;
  tokens_.Read(document_start, {&first, 1});
  return std::cmp_equal(first, opener_);
}

void Windows::CheckStart(const Counts& before, const Counts& after) const {
  if (!has_bos_ || after.conversations > before.conversations) return;
  if (StartsWithOpener(before.tokens) == (own_openers_ == 1)) return;
  throw UserError(
      "only some of the corpus's documents begin with the model's start of text, which is id {}; "
      "make all of its token files with that token, or all without it",
      opener_);
}

void Windows::Scan(int64_t group, Counts counts, Visit visit) const {
  std::array<uint64_t, kGroupDocuments> buffer = {};
  for (int64_t first = group * kGroupDocuments; first < ends_.size(); first += kGroupDocuments) {
    const auto ends = std::span(buffer).first(std::min(kGroupDocuments, ends_.size() - first));
    ends_.Read(first, ends);
    for (const uint64_t stored : ends) {
      const bool talks = marks_ && (stored & kConversationBit) != 0;
      const uint64_t end = talks ? stored & ~kConversationBit : stored;
      if (std::cmp_less_equal(end, counts.tokens) || std::cmp_greater(end, tokens_.size())) {
        ends_.Damaged("a document is out of bounds");
      }
      const int64_t own = static_cast<int64_t>(end) - counts.tokens - (talks ? 1 : own_openers_);
      const int64_t full = own < length_ ? 0 : own / length_;
      const int64_t tail = own - full * length_;
      const Counts after = {static_cast<int64_t>(end),
                            counts.targets + own,
                            counts.conversations + (talks ? 1 : 0),
                            counts.windows + full + (tail > 0 ? 1 : 0),
                            counts.full_windows + full,
                            counts.tail_tokens + tail};
      if (!visit(std::exchange(counts, after), after)) return;
    }
  }
}

void Windows::ScanFrom(Count count, int64_t value, Visit visit) const {
  const auto group = std::ranges::upper_bound(before_groups_, value, {}, count) - 1;
  Scan(group - before_groups_.begin(), *group, [&](const Counts& before, const Counts& after) {
    return after.*count <= value || visit(before, after);
  });
}

// It comes before the stretch's tokens are appended.
void Windows::AppendMarks(Stretch stretch, Example& example) const {
  std::array<uint64_t, kReadTokens> buffer;  // NOLINT(*-member-init): Read fills what is used.
  const int64_t end = stretch.first + stretch.count;
  const int64_t shift = std::ssize(example.target) - stretch.first;
  for (int64_t place = stretch.first; place < end;) {
    const int64_t first = place / 8;
    const int64_t count = std::min(kReadTokens, CeilDiv(end, 8) - first);
    marks_->Read(first, std::span(buffer).first(count));
    for (; place < std::min(end, 8 * (first + count)); ++place) {
      if ((buffer[place / 8 - first] >> place % 8 & 1) != 0)
        example.unscored.push_back(static_cast<int32_t>(place + shift));
    }
  }
}

// A window inside a document opens with the token before it, and a document with the opener.
void Windows::Append(int64_t document_start, Stretch stretch, Example& example) const {
  std::array<uint64_t, kReadTokens> buffer;  // NOLINT(*-member-init): Read fills what is used.
  if (marks_) AppendMarks(stretch, example);
  const bool opens = stretch.first == document_start;
  if (opens) example.openers.push_back(opener_);
  const int64_t end = stretch.first + stretch.count;
  for (int64_t place = stretch.first - (opens ? 0 : 1); place < end;) {
    const auto ids = std::span(buffer).first(std::min(kReadTokens, end - place));
    tokens_.Read(place, ids);
    for (const uint64_t id : ids) {
      if (std::cmp_greater_equal(id, vocab_size_))
        tokens_.Damaged("a token is not in the vocabulary");
      (place++ < stretch.first ? example.openers : example.target)
          .push_back(static_cast<int32_t>(id));
    }
  }
}

ExampleLengths Windows::Lengths(int64_t index) const {
  int64_t left = 0;
  ScanFrom(&Counts::windows, index, [&](const Counts& before, const Counts& after) {
    left = after.targets - before.targets - (index - before.windows) * length_;
    return false;
  });
  return {.target = static_cast<int>(std::min<int64_t>(left, length_))};
}

void Windows::AppendTo(int64_t index, Example& example) const {
  ScanFrom(&Counts::windows, index, [&](const Counts& before, const Counts& after) {
    CheckStart(before, after);
    const int64_t first = FirstTarget(before, after) + (index - before.windows) * length_;
    Append(before.tokens, {first, std::min<int64_t>(length_, after.tokens - first)}, example);
    return false;
  });
}

void Windows::AppendRow(int64_t row, Stretch part, Microbatch& microbatch) const {
  const auto append = [&](const Counts& before, const Counts& after, Stretch stretch) {
    CheckStart(before, after);
    Append(before.tokens, stretch, microbatch.tokens);
    microbatch.lengths.push_back({.target = static_cast<int>(stretch.count)});
  };
  if (row < total_.full_windows) {
    ScanFrom(&Counts::full_windows, row, [&](const Counts& before, const Counts& after) {
      const int64_t first = FirstTarget(before, after) + (row - before.full_windows) * length_;
      append(before, after, {first + part.first, part.count});
      return false;
    });
    return;
  }
  int64_t next = (row - total_.full_windows) * length_ + part.first;
  const int64_t end = next + part.count;
  ScanFrom(&Counts::tail_tokens, next, [&](const Counts& before, const Counts& after) {
    const int64_t count = std::min(end, after.tail_tokens) - next;
    if (count > 0) append(before, after, {after.tokens - (after.tail_tokens - next), count});
    return (next += count) < end;
  });
}

}  // namespace deeppipe
