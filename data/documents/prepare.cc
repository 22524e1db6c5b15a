#include "data/documents/prepare.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/corpus_folder.h"
#include "data/documents/file_list.h"
#include "data/documents/text_reader.h"
#include "data/prepare/ordered_map.h"
#include "data/prepare/vocabulary_trainer.h"
#include "data/vocabulary.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;
using Tell = FunctionRef<void(const std::string&)>;
using Files = std::vector<fs::path>;

bool IsDocumentFile(const fs::path& path) { return IsJsonLines(path) || IsTextFile(path); }

Files FindFiles(const std::string& names, bool of_tokens, Tell tell) {
  if (names.empty()) return {};
  const char* kinds = of_tokens ? ".idx, .bin or .npy" : ".txt or .jsonl";
  FileList list = ListFiles(names, of_tokens ? IsTokenFile : IsDocumentFile);
  if (list.files.empty())
    throw UserError("there is no {} file in {}; check the path", kinds, names);
  std::erase_if(list.left_out,
                [&](const fs::path& path) { return of_tokens && path.extension() == ".bin"; });
  if (!list.left_out.empty()) {
    tell(fmt::format("note: leaving out {} file(s) that are not {}, such as {}",
                     list.left_out.size(), kinds, list.left_out.front().string()));
  }
  if (!list.repeats.empty()) {
    tell(fmt::format("note: leaving out {} link(s) to what is read under another name, such as {}",
                     list.repeats.size(), list.repeats.front().string()));
  }
  for (const fs::path& file : list.files) {
    if (of_tokens || IsDocumentFile(file)) continue;
    throw UserError(
        "{} is neither .txt nor .jsonl, plain or with .gz or .zst added; rename it if it is one of "
        "those, or turn it into tokens with tools/tokenize_text.py",
        file.string());
  }
  return list.files;
}

int64_t Occurrences(std::string_view text, std::string_view word) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find(word, at)) != std::string_view::npos; ++at) ++count;
  return count;
}

// Encodes parts of documents on all cores, and writes their tokens in order.
class Encoder {
 public:
  Encoder(const Vocabulary& vocabulary, DocumentWriter& writer, DocumentReport& report)
      : vocabulary_(vocabulary), writer_(writer), report_(report) {}

  void Add(const DocumentPart& part) {
    constexpr size_t kBlockBytes = 1 << 18;
    constexpr size_t kMostBlocks = 128;
    if (!part.is_prompt) report_.bytes += std::ssize(part.text);
    report_.replacements += Occurrences(part.text, "\uFFFD");
    report_.markers += Occurrences(part.text, kEndOfText);
    if (blocks_.empty() || block_bytes_ >= kBlockBytes) {
      if (blocks_.size() == kMostBlocks) Flush();
      blocks_.emplace_back();
      block_bytes_ = 0;
    }
    blocks_.back().push_back({std::string(part.text), part.first, part.last, part.is_prompt});
    block_bytes_ += sizeof(Part) + part.text.size();
  }

  void Flush() {
    auto next = blocks_.begin();
    OrderedMap(
        [&] { return next == blocks_.end() ? std::nullopt : std::optional(std::move(*next++)); },
        [this](Block block) {
          for (Part& part : block) part.ids = vocabulary_.EncodeExactly(part.text, !part.first);
          return block;
        },
        [this](const Block& block) { Write(block); });
    blocks_.clear();
  }

 private:
  struct Part {
    std::string text;
    bool first;
    bool last;
    bool is_prompt;
    std::vector<int32_t> ids;
  };
  using Block = std::vector<Part>;

  void Write(const Block& block) {
    for (const Part& part : block) {
      for (const int32_t id : part.ids) {
        part.is_prompt ? writer_.AddExactly(id, /*scored=*/false) : writer_.Add(id);
        if (vocabulary_.IsUnknown(id)) ++report_.unknown;
      }
      if (part.last) writer_.EndDocument();
    }
  }

  const Vocabulary& vocabulary_;
  DocumentWriter& writer_;
  DocumentReport& report_;
  std::vector<Block> blocks_;
  size_t block_bytes_ = 0;
};

class Preparer {
 public:
  Preparer(const PrepareOptions& options, const std::optional<TokenOptions>& tokens, Tell tell)
      : options_(options),
        tokens_(tokens),
        tell_(tell),
        train_(FindFiles(options.sources.train, tokens.has_value(), tell)),
        valid_(FindFiles(options.sources.valid, tokens.has_value(), tell)),
        spm_model_(options.spm.empty() ? "" : ReadFile(options.spm, kMaxSpmBytes)),
        draft_({.out = options.out, .own_spm = spm_model_, .overwrite = options.overwrite}) {}

  PreparedDocuments Run() {
    HoldOut();
    proto::CorpusInfo& info = *manifest_.mutable_info() =
        tokens_ ? DescribeTokens() : OpenVocabulary();
    info.set_documents(true);
    std::vector<DocumentReport> reports;
    if (!valid_.empty()) {
      reports.push_back(Write("valid", valid_, *manifest_.mutable_valid()));
      if (reports.back().bytes > 0) manifest_.set_valid_bytes(reports.back().bytes);
    }
    reports.insert(reports.begin(), Write("train", train_, *manifest_.mutable_train()));
    if (!valid_.empty()) reports.back().in_training = in_training_;
    for (const auto& listed : manifest_.train()) {
      info.set_train_fingerprint(MixWords(info.train_fingerprint(), listed.checksum()));
    }
    draft_.Commit(manifest_, spm_model_);
    return {info, std::move(reports)};
  }

 private:
  // A folder of validation text often lies inside that of the training text.
  void HoldOut() {
    FileSet held_out;
    for (const fs::path& file : valid_) held_out.Add(file);
    const size_t shared =
        std::erase_if(train_, [&](const fs::path& file) { return held_out.Has(file); });
    if (train_.empty()) {
      throw UserError(
          "every file of --train={} is in --valid too, so nothing is left to train on; give "
          "--valid "
          "other files, or leave it out",
          options_.sources.train);
    }
    if (shared == 0) return;
    tell_(fmt::format("note: {} file(s) are in both --train and --valid, and are only validated on",
                      shared));
  }

  [[noreturn]] void RefuseEndless() const {
    throw UserError(
        "--eos={} never occurs in --train; give the id that ends a document. If each file is one "
        "document without that id, give --add_eos",
        tokens_->eos);
  }

  // There is no unknown piece, so the end of sentence stands in wherever one is needed.
  proto::CorpusInfo DescribeTokens() const {
    proto::CorpusInfo info;
    info.set_vocab_size(tokens_->vocab_size);
    info.set_eos_id(tokens_->eos);
    info.set_unk_id(tokens_->eos);
    info.set_parallel(false);
    return info;
  }

  void LearnVocabulary() {
    // It is not sampled, but a fault in it should show before the long work.
    for (const fs::path& file : valid_) ReadDocuments(file, [](const DocumentPart& /*part*/) {});
    VocabularyTrainer trainer(1, options_.SampleBytes());
    bool has_text = false;
    for (const fs::path& file : train_) {
      ReadDocuments(file, [&](const DocumentPart& part) {
        has_text = has_text || !part.text.empty();
        trainer.AddExactly(part.text);
        NoteProgress("reading", file);
      });
    }
    if (!has_text) RefuseEmpty("train");
    tell_(fmt::format("learning a vocabulary of {} pieces", options_.vocab_size));
    spm_model_ = std::move(trainer).Train(options_.vocab_size, {});
  }

  proto::CorpusInfo OpenVocabulary() {
    if (options_.spm.empty()) LearnVocabulary();
    vocabulary_.emplace(spm_model_, options_.spm);
    if (!vocabulary_->KeepsWhitespace()) {
      throw UserError(
          "{} would lose the documents' newlines, tabs or runs of spaces; leave --spm out, or give "
          "the spm.model of another corpus of documents",
          options_.spm.string());
    }
    proto::CorpusInfo info = vocabulary_->Describe({}, /*parallel=*/false);
    NoteVocabularySize(options_, info.vocab_size(), tell_);
    return info;
  }

  // Returns the bytes of their text, or 0 unless every file says.
  int64_t CopyTokenFiles(const Files& files, bool is_training, DocumentWriter& writer) {
    // Validation text is often a stretch of one document.
    bool has_ends = tokens_->add_eos || !is_training;
    bool warned = false;
    std::vector<int64_t> bytes;
    for (const fs::path& file : files) {
      NoteProgress("copying", file);
      const CopiedTokens copied = CopyTokens(file, *tokens_, writer);
      has_ends |= copied.has_ends;
      bytes.push_back(copied.text_bytes);
      if (!copied.may_be_turns || std::exchange(warned, true)) continue;
      tell_(fmt::format(
          "warning: most documents of {} begin alike. If it has chats, and --eos={} ends their "
          "turns, each turn has become a document, and no answer sees its question; give the chats "
          "to tools/tokenize_text.py as \"messages\"",
          file.string(), tokens_->eos));
    }
    if (!has_ends && writer.documents() > 0) RefuseEndless();
    return std::ranges::min(bytes) > 0 ? std::reduce(bytes.begin(), bytes.end()) : 0;
  }

  DocumentReport Write(const std::string& subset, const Files& files,
                       google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>& written) {
    DocumentReport report = {.subset = subset, .files = std::ssize(files)};
    DocumentWriter writer(draft_.folder() / subset, manifest_.info(), [&](uint64_t document) {
      if (subset == "valid") {
        ++held_out_[document];
      } else if (const auto copies = held_out_.extract(document)) {
        in_training_ += copies.mapped();
      }
    });
    if (tokens_) {
      report.bytes = CopyTokenFiles(files, subset == "train", writer);
    } else {
      Encoder encoder(*vocabulary_, writer, report);
      for (const fs::path& file : files) {
        ReadDocuments(file, [&](const DocumentPart& part) {
          encoder.Add(part);
          NoteProgress("encoding", file);
        });
      }
      encoder.Flush();
    }
    if (writer.documents() == 0) RefuseEmpty(subset);
    report.documents = writer.documents();
    report.empty = writer.empty();
    report.tokens = writer.tokens();
    report.unscored = writer.marked();
    report.longest = writer.longest();
    for (const auto& listed : std::move(writer).Finish()) *written.Add() = listed;
    return report;
  }

  [[noreturn]] void RefuseEmpty(const std::string& subset) const {
    throw UserError("--{}={} has nothing but empty documents; check the files", subset,
                    subset == "train" ? options_.sources.train : options_.sources.valid);
  }

  void NoteProgress(std::string_view doing, const fs::path& file) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_note_) return;
    next_note_ = now + std::chrono::seconds(5);
    tell_(fmt::format("{} {}", doing, file.string()));
  }

  const PrepareOptions& options_;
  const std::optional<TokenOptions>& tokens_;
  Tell tell_;
  Files train_;
  Files valid_;
  std::string spm_model_;
  CorpusDraft draft_;
  std::optional<Vocabulary> vocabulary_;
  proto::CorpusManifest manifest_;
  std::chrono::steady_clock::time_point next_note_;
  std::unordered_map<uint64_t, int64_t>
      held_out_;  // Validation's documents, until training has them.
  int64_t in_training_ = 0;
};

}  // namespace

PreparedDocuments PrepareDocuments(const PrepareOptions& options,
                                   const std::optional<TokenOptions>& tokens, Tell tell) {
  CheckOptions(options);
  if (tokens && (tokens->eos < 0 || tokens->eos >= tokens->vocab_size)) {
    throw UserError("--eos={} is outside --vocab_size={}; give the id that ends a document",
                    tokens->eos, tokens->vocab_size);
  }
  return Preparer(options, tokens, tell).Run();
}

std::string FormatReport(const DocumentReport& report) {
  std::string text =
      fmt::format("{}: {} document(s) from {} file(s), {} tokens, the longest with {}\n",
                  report.subset, report.documents, report.files, report.tokens, report.longest);
  if (report.unscored > 0) {
    text += fmt::format("  {} of the tokens are answers, and only those count in the loss\n",
                        report.tokens - report.unscored);
  } else if (report.bytes > 0) {
    text += fmt::format("  {} bytes of text, or {:.2f} a token\n", report.bytes,
                        static_cast<double>(report.bytes) / static_cast<double>(report.tokens));
  }
  if (report.empty > 0) text += fmt::format("  {} empty document(s) left out\n", report.empty);
  if (report.in_training > 0) {
    text += fmt::format("  {} document(s) are in training too, which will flatter the model\n",
                        report.in_training);
  }
  if (report.markers > 0) {
    text += fmt::format(
        "  {} time(s), {} stays text; it ends a document only alone on a line of a .txt\n",
        report.markers, kEndOfText);
  }
  if (report.replacements > 0) {
    text +=
        fmt::format("  {} character(s) are U+FFFD, which also replaces half of a surrogate pair\n",
                    report.replacements);
  }
  if (report.unknown > 0) {
    text += fmt::format("  {} unknown piece(s); a vocabulary of 1100 or more has none\n",
                        report.unknown);
  }
  return text;
}

}  // namespace deeppipe
