#include "data/prepare/prepare.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <optional>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/corpus_file.h"
#include "data/corpus_folder.h"
#include "data/prepare/cell_survey.h"
#include "data/prepare/ordered_map.h"
#include "data/prepare/repeats.h"
#include "data/prepare/vocabulary_trainer.h"
#include "data/vocabulary.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr size_t kBlockBytes = 1 << 20;
// SentencePiece's longest piece is 16 characters, so longer text need not be encoded to be dropped.
constexpr int64_t kMaxPieceBytes = 64;
constexpr int kMaxSampleMib = 1024;
constexpr std::chrono::seconds kProgressInterval{5};

using Tell = FunctionRef<void(const std::string&)>;
using FileList = google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>;

enum class Verdict { kKept, kBlank, kEmptySide, kPlaceholder, kOverlong };

struct Row {
  TextPair text;
  Example pieces;
  Verdict verdict = Verdict::kKept;
};
using Block = std::vector<Row>;

struct Pass {
  const PairFiles& files;
  bool parallel = true;
  int max_pieces = 0;
  const Vocabulary* vocabulary = nullptr;  // Null in the pass that only cleans.
};

std::optional<Block> ReadBlock(PairReader& reader) {
  Block block;
  size_t bytes = 0;
  for (TextPair pair; bytes < kBlockBytes && reader.Next(pair);) {
    bytes += sizeof(Row) + pair.source.size() + pair.target.size();
    block.push_back({.text = std::exchange(pair, {})});
  }
  return block.empty() ? std::nullopt : std::optional(std::move(block));
}

Verdict CleanAndEncode(const Pass& pass, Row& row) {
  const std::string& source = row.text.source = CleanText(row.text.source);
  const std::string& target = row.text.target = CleanText(row.text.target);
  if (source.empty() && target.empty()) return Verdict::kBlank;
  if (target.empty() || (pass.parallel && source.empty())) return Verdict::kEmptySide;
  const bool in_table = pass.files.table.has_value();
  if (IsPlaceholder(source, target, in_table) || IsPlaceholder(target, source, in_table))
    return Verdict::kPlaceholder;
  const auto plainly_long = [&pass](const std::string& text) {
    return std::ssize(text) > pass.max_pieces * kMaxPieceBytes ||
           std::ranges::count(text, ' ') >= pass.max_pieces;
  };
  if (plainly_long(source) || plainly_long(target)) return Verdict::kOverlong;
  if (pass.vocabulary == nullptr) return Verdict::kKept;
  Example& pieces = row.pieces;
  pieces = {.source = pass.vocabulary->Encode(source), .target = pass.vocabulary->Encode(target)};
  if (pieces.target.empty() || (pass.parallel && pieces.source.empty())) return Verdict::kEmptySide;
  const bool fits =
      std::max(std::ssize(pieces.source), std::ssize(pieces.target)) <= pass.max_pieces;
  return fits ? Verdict::kKept : Verdict::kOverlong;
}

// Hands each usable pair to `keep`, in order, and counts all pairs in `report`.
void RunPass(const Pass& pass, Tell tell, PairReport& report, FunctionRef<void(const Row&)> keep) {
  PairReader reader(pass.files);
  int64_t blanks = 0;  // Since the last other line. Those at the end of the text are not pairs.
  auto last_told = std::chrono::steady_clock::now();
  const auto work = [&pass](Block block) {
    for (Row& row : block) row.verdict = CleanAndEncode(pass, row);
    return block;
  };
  const auto consume = [&](const Block& block) {
    for (const Row& row : block) {
      if (row.verdict != Verdict::kBlank) report.empty += std::exchange(blanks, 0);
      if (row.verdict == Verdict::kBlank) ++blanks;
      if (row.verdict == Verdict::kEmptySide) ++report.empty;
      if (row.verdict == Verdict::kPlaceholder) ++report.placeholders;
      if (row.verdict == Verdict::kOverlong) ++report.overlong;
      if (row.verdict != Verdict::kKept) continue;
      ++report.kept;
      keep(row);
    }
    if (const auto now = std::chrono::steady_clock::now(); now - last_told > kProgressInterval) {
      tell(fmt::format("  {} lines", block.back().text.line));
      last_told = now;
    }
  };
  tell((pass.vocabulary != nullptr ? "encoding " : "reading ") + pass.files.Name());
  OrderedMap([&reader] { return ReadBlock(reader); }, work, consume);
  report.marked_lines = reader.marked_lines();
  if (report.kept == 0) {
    throw UserError(
        "there is no usable {} in {}: {} empty, and {} longer than --max_pieces={}; give text with "
        "one sentence on each line, and LF or CRLF line ends",
        pass.parallel ? "pair" : "line", pass.files.Name(),
        report.empty + report.placeholders + blanks, report.overlong, pass.max_pieces);
  }
}

// The place of `name` in `names`, to which it is added if it is new.
int Intern(const std::string& name, std::vector<std::string>& names) {
  const auto place = std::ranges::find(names, name) - names.begin();
  if (place == std::ssize(names)) names.push_back(name);
  return static_cast<int>(place);
}

void CountPieces(const Vocabulary& vocabulary, std::span<const int32_t> pieces, SideCounts& side) {
  side.pieces += std::ssize(pieces);
  side.longest = std::max(side.longest, static_cast<int>(pieces.size()));
  for (const int32_t id : pieces) {
    if (vocabulary.IsUnknown(id)) ++side.unknown;
    if (vocabulary.IsByte(id)) ++side.bytes;
  }
}

bool HasNoBreakSpace(const std::string& text) { return text.find("\u00A0") != std::string::npos; }

void CheckRange(std::string_view flag, int value, int least, int most) {
  if (value >= least && value <= most) return;
  throw UserError("--{} cannot be {}; give a number from {} to {}", flag, value, least, most);
}

using References = std::map<int64_t, std::string>;

int64_t PairsIn(const FileList& files) {
  int64_t pairs = 0;
  for (const auto& file : files) pairs += file.pairs();
  return pairs;
}

void NoteRepeats(const RepeatCounter& counter, PairReport& report) {
  report.repeats = counter.Repeats();
  report.repeats_are_exact = counter.is_exact();
}

class Preparer {
 public:
  Preparer(const PrepareOptions& options, Tell tell)
      : options_(options),
        tell_(tell),
        sources_(FindSources(options.sources)),
        spm_model_(options.spm.empty() ? "" : ReadFile(options.spm, kMaxSpmBytes)),
        draft_({.out = options.out, .own_spm = spm_model_, .overwrite = options.overwrite}) {
    for (const PairSource& source : sources_) {
      Intern(source.direction.target, targets_);
      if (options.sources.both_directions) Intern(source.direction.source, targets_);
    }
  }

  PreparedCorpus Run() {
    if (options_.spm.empty()) LearnVocabulary();
    const Vocabulary vocabulary(spm_model_, options_.spm);
    proto::CorpusInfo& info = *manifest_.mutable_info();
    info = vocabulary.Describe(targets_, parallel());
    NoteVocabularySize(options_, info.vocab_size(), tell_);
    std::vector<PairReport> reports;
    for (const PairSource& source : sources_) EncodeBoth(source, vocabulary, reports);
    for (const auto& listed : manifest_.train()) {
      info.set_train_fingerprint(MixWords(info.train_fingerprint(), listed.checksum()));
    }
    draft_.Commit(manifest_, spm_model_);
    return {.info = info, .reports = std::move(reports)};
  }

 private:
  bool parallel() const { return sources_.front().direction.parallel(); }

  void Read(const PairFiles& files, FunctionRef<void(const Row&)> keep) const {
    PairReport unused;
    RunPass({.files = files, .parallel = parallel(), .max_pieces = options_.max_pieces}, tell_,
            unused, keep);
  }

  void LearnVocabulary() {
    std::vector<std::string> languages = targets_;
    for (const PairSource& source : sources_) {
      if (parallel()) Intern(source.direction.source, languages);
      // Not sampled, but a fault in it should show before the long work.
      if (source.valid) Read(*source.valid, [](const Row&) {});
    }
    VocabularyTrainer trainer(static_cast<int>(languages.size()), options_.SampleBytes());
    for (const PairSource& source : sources_) {
      const int target = Intern(source.direction.target, languages);
      const int other = parallel() ? Intern(source.direction.source, languages) : target;
      Read(source.train, [&](const Row& row) {
        if (parallel()) trainer.Add(other, row.text.source);
        trainer.Add(target, row.text.target);
      });
    }
    tell_(fmt::format("learning a vocabulary of {} pieces", options_.vocab_size));
    spm_model_ = std::move(trainer).Train(options_.vocab_size, TagPieces(targets_));
  }

  // The validation text goes first, so that its pairs are known when the training text is read.
  void EncodeBoth(const PairSource& source, const Vocabulary& vocabulary,
                  std::vector<PairReport>& reports) {
    PairReport train = {.direction = source.direction, .subset = "train"};
    PairReport valid = {.direction = source.direction, .subset = "valid"};
    RepeatCounter in_train;
    if (source.valid) {
      RepeatCounter in_valid;
      const int64_t first = PairsIn(manifest_.valid());
      std::array<References, 2> references;
      Encode(*source.valid, vocabulary, valid, *manifest_.mutable_valid(), [&](const Row& row) {
        in_valid.Add(row.text);
        in_train.HoldOut(row.text);
        if (!parallel()) return;
        const int64_t pair = first + valid.kept - 1;
        if (vocabulary.Decode(row.pieces.target) != row.text.target)
          references[0][pair] = row.text.target;
        if (!options_.sources.both_directions) return;
        if (vocabulary.Decode(row.pieces.source) != row.text.source)
          references[1][pair] = row.text.source;
      });
      Store(references[0], 0);
      Store(references[1], valid.kept);
      NoteRepeats(in_valid, valid);
    } else if (!options_.sources.valid.empty()) {
      tell_(fmt::format("note: {} has no validation set", source.direction.Name()));
    }
    Encode(source.train, vocabulary, train, *manifest_.mutable_train(),
           [&](const Row& row) { in_train.Add(row.text); });
    NoteRepeats(in_train, train);
    valid.in_training = in_train.held_out_and_added();
    reports.push_back(train);
    if (source.valid) reports.push_back(valid);
  }

  // A manifest has a limit on its size. Past this share of it, the pieces must do as references.
  void Store(const References& references, int64_t offset) {
    constexpr size_t kMostBytes = 32 << 20;
    constexpr size_t kFramingBytes = 48;
    for (const auto& [pair, text] : references) {
      if ((reference_bytes_ += kFramingBytes + text.size()) > kMostBytes) return;
      proto::CorpusManifest::Reference& reference = *manifest_.add_references();
      reference.set_pair(pair + offset);
      reference.set_text(text);
    }
  }

  void Encode(const PairFiles& files, const Vocabulary& vocabulary, PairReport& report,
              FileList& written, FunctionRef<void(const Row&)> see) const {
    const proto::CorpusInfo& info = manifest_.info();
    std::vector<CorpusFileWriter> writers;
    std::vector<std::optional<int32_t>> tags;
    for (const Direction& direction : {report.direction, report.direction.Reversed()}) {
      writers.emplace_back(CorpusFileWriter::Options{.folder = draft_.folder(),
                                                     .subset = report.subset,
                                                     .direction = direction.Name(),
                                                     .vocab_size = info.vocab_size()});
      tags.push_back(TargetTag(info, direction.target));
      if (!options_.sources.both_directions) break;
    }
    const auto write = [&](int way, std::span<const int32_t> from, std::span<const int32_t> to) {
      writers[way].Add({.source = parallel() ? FrameSide(tags[way], from, info.eos_id())
                                             : std::vector<int32_t>(),
                        .target = FrameSide(std::nullopt, to, info.eos_id())});
    };
    report.files = files.Name();
    const Pass pass{.files = files,
                    .parallel = parallel(),
                    .max_pieces = options_.max_pieces,
                    .vocabulary = &vocabulary};
    RunPass(pass, tell_, report, [&](const Row& row) {
      const std::vector<int32_t>& source = row.pieces.source;
      const std::vector<int32_t>& target = row.pieces.target;
      see(row);
      write(0, source, target);
      if (writers.size() > 1) write(1, target, source);
      CountPieces(vocabulary, source, report.source);
      CountPieces(vocabulary, target, report.target);
      if (HasNoBreakSpace(row.text.source) || HasNoBreakSpace(row.text.target)) ++report.no_break;
      report.last = row.text;
      report.alignment.Add(row.text.line, {.source = static_cast<int>(source.size()),
                                           .target = static_cast<int>(target.size())});
    });
    for (CorpusFileWriter& writer : writers) {
      for (const auto& listed : std::move(writer).Finish()) *written.Add() = listed;
    }
  }

  const PrepareOptions& options_;
  Tell tell_;
  std::vector<PairSource> sources_;
  std::string spm_model_;
  CorpusDraft draft_;
  std::vector<std::string> targets_;
  proto::CorpusManifest manifest_;
  size_t reference_bytes_ = 0;
};

}  // namespace

void NoteVocabularySize(const PrepareOptions& options, int size, Tell tell) {
  if (size > kMaxVocabSize) {
    throw UserError("{} gives {} pieces, over the limit of {}; use a smaller model",
                    options.spm.string(), size, kMaxVocabSize);
  }
  if (options.spm.empty() && size < options.vocab_size) {
    tell(fmt::format("note: the text fills only {} of the {} pieces of --vocab_size", size,
                     options.vocab_size));
  }
}

void CheckOptions(const PrepareOptions& options) {
  CheckRange("vocab_size", options.vocab_size, 5, kMaxVocabSize);
  // A side also holds a tag and the end of sentence.
  CheckRange("max_pieces", options.max_pieces, 1, kMaxSideTokens - 2);
  CheckRange("sample_mib", options.sample_mib.value_or(1), 1, kMaxSampleMib);
}

PreparedCorpus PrepareCorpus(const PrepareOptions& options, Tell tell) {
  CheckOptions(options);
  return Preparer(options, tell).Run();
}

}  // namespace deeppipe
