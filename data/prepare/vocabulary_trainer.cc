#include "data/prepare/vocabulary_trainer.h"

#include <fmt/ranges.h>
#include <glog/logging.h>
#include <sentencepiece_trainer.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/text/text.h"
#include "proto/sentencepiece.pb.h"
#include "runtime/error.h"
#include "runtime/io/ticker.h"

namespace deeppipe {
namespace {

constexpr int kUnicodeSize = 0x110000;
constexpr int kSpecialPieces = 4;
constexpr int kBytePieces = 256;
// From this size on, the byte pieces are worth their room even if every character has a piece.
constexpr int kRoomyVocabSize = 4 * kBytePieces;
// SentencePiece skips a sentence of over 4,192 bytes, so only this much of one is sampled.
constexpr size_t kSampledBytes = 4000;
// SentencePiece writes the space as the first, and skips any sentence that holds the second.
constexpr int32_t kSpaceMark = 0x2581;
constexpr int32_t kReservedMark = 0x2585;

class SentenceList : public sentencepiece::SentenceIterator {
 public:
  explicit SentenceList(std::vector<std::string> sentences) : sentences_(std::move(sentences)) {}
  bool done() const override { return sentences_.empty(); }
  void Next() override { sentences_.pop_back(); }
  const std::string& value() const override { return sentences_.back(); }
  sentencepiece::util::Status status() const override { return {}; }

 private:
  std::vector<std::string> sentences_;
};

// The pieces of a run such as "-----" can come in several orders with one total score.
// SentencePiece adds scores as floats, so its rounding would choose, and no other tokeniser could
// follow. Multiples of `step` add exactly, up to a sum of 2^24 steps. A user-defined piece has a
// score that is no such multiple, so it becomes an ordinary one.
std::string WithExactScores(const std::string& spm_model, float step) {
  using Piece = proto::SentencePieceModel::Piece;
  proto::SentencePieceModel model;
  CHECK(model.ParseFromString(spm_model));
  for (Piece& piece : *model.mutable_pieces()) {
    if (piece.type() == Piece::USER_DEFINED) piece.set_type(Piece::NORMAL);
    if (piece.type() == Piece::NORMAL) piece.set_score(step * std::round(piece.score() / step));
  }
  return model.SerializeAsString();
}

}  // namespace

VocabularyTrainer::VocabularyTrainer(int languages, int64_t sample_bytes)
    : share_(sample_bytes / languages), samples_(languages), character_counts_(kUnicodeSize) {}

void VocabularyTrainer::Add(int language, std::string_view clean_text) {
  for (std::string_view rest = clean_text; !rest.empty();) ++character_counts_[TakeCharacter(rest)];
  Sample& sample = samples_[language];
  const uint64_t key = MixWords(language, sample.seen++);
  if (key >= sample.cutoff) return;
  const auto cost = [](const Sentence& sentence) {
    return static_cast<int64_t>(sizeof(sentence) + sentence.text.size());
  };
  sample.sentences.push_back(
      {.key = key, .text = std::string(clean_text.substr(0, kSampledBytes))});
  sample.bytes += cost(sample.sentences.back());
  std::ranges::push_heap(sample.sentences, {}, &Sentence::key);
  while (sample.bytes > share_) {
    std::ranges::pop_heap(sample.sentences, {}, &Sentence::key);
    sample.bytes -= cost(sample.sentences.back());
    sample.cutoff = sample.sentences.back().key;
    sample.sentences.pop_back();
  }
}

// No piece spans a control character, so the text between two of them is sampled as a sentence.
void VocabularyTrainer::AddExactly(std::string_view text) {
  keeps_whitespace_ = true;
  while (!text.empty()) {
    std::string_view rest = text;
    while (!rest.empty() && static_cast<unsigned char>(rest.front()) >= ' ' &&
           text.size() - rest.size() < kSampledBytes / 2) {
      TakeCharacter(rest);
    }
    if (rest.size() == text.size()) {
      ++character_counts_[TakeCharacter(rest)];
    } else {
      Add(0, text.substr(0, text.size() - rest.size()));
    }
    text = rest;
  }
}

std::string VocabularyTrainer::Controls() const {
  std::vector<char> controls;
  for (char c = 1; c < ' ' && keeps_whitespace_; ++c) {
    if (c == '\n' || c == '\t' || character_counts_[c] > 0) controls.push_back(c);
  }
  return fmt::format("{}", fmt::join(controls, ","));
}

std::vector<int32_t> VocabularyTrainer::Alphabet() const {
  std::vector<int32_t> alphabet;
  for (int32_t c = ' ' + 1; c < kUnicodeSize; ++c) {
    if (character_counts_[c] > 0 && c != kSpaceMark) alphabet.push_back(c);
  }
  std::ranges::stable_sort(alphabet, std::greater(),
                           [this](int32_t c) { return character_counts_[c]; });
  return alphabet;
}

std::vector<std::string> VocabularyTrainer::TakeSentences(std::span<const int32_t> alphabet) {
  // Each character is also a sentence, as the sample may lack it. So is the space mark, which
  // keeps the list from being empty.
  std::vector<std::string> sentences(1);
  AppendCharacter(kSpaceMark, sentences.back());
  std::vector<bool> known(kUnicodeSize);
  for (const int32_t character : alphabet) {
    known[character] = character != kReservedMark;
    AppendCharacter(character, sentences.emplace_back());
  }
  for (Sample& sample : std::exchange(samples_, {})) {
    std::ranges::sort(sample.sentences, {}, &Sentence::key);
    for (const Sentence& sentence : sample.sentences) {
      std::string& text = sentences.emplace_back();
      for (std::string_view rest = sentence.text; !rest.empty();) {
        const int32_t character = TakeCharacter(rest);
        AppendCharacter(character >= 0 && known[character] ? character : ' ', text);
      }
    }
  }
  return sentences;
}

std::string VocabularyTrainer::Train(int vocab_size, std::span<const std::string> tags) && {
  std::vector<int32_t> alphabet = Alphabet();
  std::string reserved = Controls();
  // With the space mark.
  const int fixed = kSpecialPieces + static_cast<int>(tags.size() + (reserved.size() + 1) / 2) + 1;
  const int by_bytes = fixed + kBytePieces + 2;
  const bool needs_bytes =
      keeps_whitespace_ && character_counts_[0] + character_counts_[kSpaceMark] > 0;
  const int by_characters = needs_bytes ? by_bytes : fixed + static_cast<int>(alphabet.size());
  if (vocab_size < std::min(by_characters, by_bytes)) {
    throw UserError("--vocab_size={} is too small for the text's {} characters; give at least {}",
                    vocab_size, alphabet.size(), std::min(by_characters, by_bytes));
  }
  // Documents take bytes as soon as there is room, so that no later text loses a character.
  const int roomy =
      keeps_whitespace_
          ? std::min(kRoomyVocabSize, kBytePieces + 2 * static_cast<int>(alphabet.size()))
          : kRoomyVocabSize;
  const bool byte_fallback =
      needs_bytes || vocab_size >= roomy + fixed || vocab_size < by_characters;
  if (byte_fallback) {
    // Rare characters give way to longer pieces, and are spelt in bytes.
    alphabet.resize(std::min<size_t>(alphabet.size(), (vocab_size - fixed - kBytePieces) / 2));
  } else if (character_counts_[kReservedMark] > 0) {
    AppendCharacter(kReservedMark, reserved += reserved.empty() ? "" : ",");
  }
  std::unordered_map<std::string, std::string> options = {
      {"vocab_size", std::to_string(vocab_size)},
      {"hard_vocab_limit", "false"},
      {"character_coverage", "1"},
      {"byte_fallback", byte_fallback ? "true" : "false"},
      {"normalization_rule_name", "identity"},
      {"bos_id", "0"},
      {"pad_id", "1"},
      {"eos_id", "2"},
      {"unk_id", "3"},
      // The model depends on how its sums are split, so the count is not the machine's.
      {"num_threads", "8"},
      {"minloglevel", "2"}};
  if (keeps_whitespace_) {
    options.insert({{"add_dummy_prefix", "false"},
                    {"remove_extra_whitespaces", "false"},
                    {"allow_whitespace_only_pieces", "true"}});
  }
  if (!tags.empty()) options["control_symbols"] = fmt::format("{}", fmt::join(tags, ","));
  if (!reserved.empty()) options["user_defined_symbols"] = reserved;
  SentenceList sentences(TakeSentences(alphabet));
  std::string model;
  const Ticker ticker("learning the vocabulary");
  const auto status = sentencepiece::SentencePieceTrainer::Train(options, &sentences, &model);
  if (!status.ok()) {
    throw UserError("SentencePiece cannot learn {} pieces from this text ({}); change --vocab_size",
                    vocab_size, status.ToString());
  }
  return WithExactScores(model, keeps_whitespace_ ? 0x1p-3F : 0x1p-8F);
}

}  // namespace deeppipe
