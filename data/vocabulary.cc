#include "data/vocabulary.h"

#include <sentencepiece_processor.h>
#include <sentencepiece_trainer.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "data/text/text.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

void ThrowIfFailed(const sentencepiece::util::Status& status) {
  if (!status.ok()) throw std::runtime_error("SentencePiece failed: " + status.ToString());
}

// Some versions log as they load a model. Only the trainer takes a log level, which it sets for the
// whole library before it fails for want of text.
void QuietenSentencePiece() {
  const std::unordered_map<std::string, std::string> options = {{"minloglevel", "2"}};
  sentencepiece::SentencePieceTrainer::Train(options).IgnoreError();
}

}  // namespace

Vocabulary::Vocabulary(std::string_view spm_model, const std::string& origin)
    : processor_(std::make_unique<sentencepiece::SentencePieceProcessor>()) {
  static std::once_flag quietened;
  std::call_once(quietened, QuietenSentencePiece);
  if (!processor_->LoadFromSerializedProto(spm_model).ok()) {
    throw UserError("{} is not a SentencePiece model; give the .model file that spm_train writes",
                    origin);
  }
}

Vocabulary::~Vocabulary() = default;

std::vector<int32_t> Vocabulary::Encode(std::string_view text) const {
  std::vector<int32_t> ids;
  ThrowIfFailed(processor_->Encode(text, &ids));
  return ids;
}

std::string Vocabulary::Decode(std::span<const int32_t> ids) const {
  return CleanText(DecodeExactly(ids));
}

// SentencePiece would take this mark for a space, so it is spelt in bytes. A model may also put a
// space before any text, which is left out by encoding a newline first and then dropping it.
std::vector<int32_t> Vocabulary::EncodeExactly(std::string_view text, bool goes_on) const {
  constexpr std::string_view kSpaceMark = "\u2581";
  const std::vector<int32_t> newline = Encode("\n");
  std::vector<int32_t> ids;
  for (; !text.empty(); goes_on = true) {
    const std::string_view part = text.substr(0, text.find(kSpaceMark));
    std::vector<int32_t> own = goes_on ? Encode("\n" + std::string(part)) : Encode(part);
    if (goes_on && std::ranges::mismatch(newline, own).in1 == newline.end()) {
      own.erase(own.begin(), own.begin() + std::ssize(newline));
    } else if (goes_on) {
      own = Encode(part);
    }
    ids.insert(ids.end(), own.begin(), own.end());
    if (part.size() == text.size()) break;
    for (const char* byte : {"<0xE2>", "<0x96>", "<0x81>"})
      ids.push_back(processor_->PieceToId(byte));
    text.remove_prefix(part.size() + kSpaceMark.size());
  }
  return ids;
}

bool Vocabulary::KeepsWhitespace() const {
  const std::string sample = "\n\n   \t\n";
  return DecodeExactly(EncodeExactly(sample)) == sample;
}

std::string Vocabulary::DecodeExactly(std::span<const int32_t> ids) const {
  std::vector<int32_t> known(ids.begin(), ids.end());
  std::erase_if(known, [this](int32_t id) { return id < 0 || id >= pieces(); });
  std::string text;
  ThrowIfFailed(processor_->Decode(known, &text));
  return text;
}

int Vocabulary::pieces() const { return processor_->GetPieceSize(); }

bool Vocabulary::HasTags() const {
  for (int id = 0; id < pieces(); ++id) {
    const std::string_view piece = processor_->IdToPiece(id);
    if (piece.size() > 4 && piece.starts_with("<2") && piece.ends_with('>')) return true;
  }
  return false;
}

bool Vocabulary::IsUnknown(int32_t id) const { return processor_->IsUnknown(id); }
bool Vocabulary::IsByte(int32_t id) const { return processor_->IsByte(id); }

proto::CorpusInfo Vocabulary::Describe(std::span<const std::string> target_languages,
                                       bool parallel) const {
  proto::CorpusInfo info;
  int size = pieces();
  info.set_eos_id(processor_->eos_id() >= 0 ? processor_->eos_id() : size++);
  // A piece that no model has, as its unknown piece may go by any name.
  info.set_unk_id(processor_->PieceToId(""));
  info.set_parallel(parallel);
  const std::vector<std::string> tags = TagPieces(target_languages);
  for (size_t i = 0; i < target_languages.size(); ++i) {
    proto::CorpusInfo::Language& language = *info.add_target_languages();
    language.set_name(target_languages[i]);
    if (tags.empty()) continue;
    const int id = processor_->PieceToId(tags[i]);
    language.set_tag_id(IsUnknown(id) ? size++ : id);
  }
  info.set_vocab_size(size);
  return info;
}

std::vector<std::string> TagPieces(std::span<const std::string> target_languages) {
  std::vector<std::string> tags;
  if (target_languages.size() < 2) return tags;
  for (const std::string& language : target_languages) tags.push_back("<2" + language + ">");
  return tags;
}

std::optional<int32_t> TargetTag(const proto::CorpusInfo& info, const std::string& language) {
  if (language.empty() && info.target_languages().empty()) return std::nullopt;
  const std::string& usual =
      info.target_languages_size() == 1 ? info.target_languages(0).name() : info.default_target();
  std::string names;
  for (const proto::CorpusInfo::Language& known : info.target_languages()) {
    if (known.name() == (language.empty() ? usual : language)) {
      return known.has_tag_id() ? std::optional(known.tag_id()) : std::nullopt;
    }
    names += (names.empty() ? "" : ", ") + known.name();
  }
  if (language.empty()) {
    throw UserError("the model has several target languages; choose one with --to: {}", names);
  }
  throw UserError("the model has no target language \"{}\"; --to can be: {}", language, names);
}

std::vector<int32_t> FrameSide(std::optional<int32_t> tag, std::span<const int32_t> pieces,
                               int32_t eos_id) {
  std::vector<int32_t> side;
  side.reserve(pieces.size() + 2);
  if (tag) side.push_back(*tag);
  side.insert(side.end(), pieces.begin(), pieces.end());
  side.push_back(eos_id);
  return side;
}

}  // namespace deeppipe
