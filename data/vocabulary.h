// Turns text into token ids and back, through a SentencePiece model.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/corpus.pb.h"

namespace sentencepiece {
class SentencePieceProcessor;
}

namespace deeppipe {

inline constexpr int kMaxVocabSize = 1 << 20;
inline constexpr int64_t kMaxSpmBytes = 64 << 20;

// The bytes in which a corpus stores each token.
constexpr int TokenBytes(int vocab_size) { return vocab_size <= 1 << 16 ? 2 : 4; }

// Its methods may be called from several threads at once.
class Vocabulary {
 public:
  // `origin` names the model in the UserError that a damaged one throws.
  Vocabulary(std::string_view spm_model, const std::string& origin);
  ~Vocabulary();
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;

  // The pieces of text that CleanText gave, with no tag and no end of sentence.
  std::vector<int32_t> Encode(std::string_view text) const;
  // One line of clean UTF-8, whatever the ids. Special ids give no text.
  std::string Decode(std::span<const int32_t> ids) const;

  // The same for the text of documents, which is kept as it is. `goes_on` says that the text is not
  // the start of its document.
  std::vector<int32_t> EncodeExactly(std::string_view text, bool goes_on = false) const;
  std::string DecodeExactly(std::span<const int32_t> ids) const;
  // Whether those two keep newlines, tabs and runs of spaces.
  bool KeepsWhitespace() const;

  int pieces() const;
  // Whether a piece is a language's tag, as "<2de>" is.
  bool HasTags() const;
  bool IsUnknown(int32_t id) const;
  bool IsByte(int32_t id) const;
  // False for a special id, and for a piece that is only a space or a control character.
  bool GivesText(int32_t id) const { return !Decode({&id, 1}).empty(); }

  // The ids of a corpus with these target languages. An end of sentence or a tag that the model
  // lacks gets an id after its last piece.
  proto::CorpusInfo Describe(std::span<const std::string> target_languages, bool parallel) const;

 private:
  std::unique_ptr<sentencepiece::SentencePieceProcessor> processor_;
};

// The pieces that tag these target languages: "<2de>". One language alone needs none.
std::vector<std::string> TagPieces(std::span<const std::string> target_languages);

// The tag that asks for `language`, or none if the corpus has no tags. An empty name asks for the
// only target language, or the default one. Throws UserError, which lists the languages.
std::optional<int32_t> TargetTag(const proto::CorpusInfo& info, const std::string& language);

// One side of an example: the tag if there is one, the pieces, and the end of sentence.
std::vector<int32_t> FrameSide(std::optional<int32_t> tag, std::span<const int32_t> pieces,
                               int32_t eos_id);

}  // namespace deeppipe
