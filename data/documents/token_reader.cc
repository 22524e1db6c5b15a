#include "data/documents/token_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <regex>
#include <system_error>
#include <utility>

#include "data/documents/text_reader.h"
#include "data/documents/turn_watch.h"
#include "data/vocabulary.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMegatronMagic("MMIDIDX\0\0", 9);
constexpr std::string_view kNumpyMagic = "\x93NUMPY";
// tools/tokenize_text.py writes these two. docs/formats.md gives the format.
constexpr std::string_view kMarkedMagic = "DPMT";
constexpr std::string_view kTextBytesMark = "utf8";
constexpr int64_t kHeaderBytes = 1024;

// Some tokens of a file.
struct Stretch {
  int64_t offset = 0;  // In bytes.
  int64_t count = 0;
  int width = 0;
  uint64_t flags = 0;  // The bits of a token that are not its id.
};

// A file that keeps little of itself in memory, however much of it is read.
class BinaryFile {
 public:
  explicit BinaryFile(fs::path path) : path_(std::move(path)), file_(Map()) {}

  std::string name() const { return path_.string(); }
  int64_t size() const { return static_cast<int64_t>(file_.size()); }

  void Read(int64_t offset, std::span<std::byte> bytes) {
    constexpr int64_t kMostResident = 64 << 20;
    if (!file_.Read(offset, bytes)) CutOff(offset + std::ssize(bytes));
    if ((resident_ += std::ssize(bytes)) < kMostResident) return;
    file_.Release();
    resident_ = 0;
  }

  template <typename T>
  T At(int64_t offset) {
    T value = {};
    Read(offset, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  // It is shorter than `count` if the file is.
  std::string Start(int64_t count) {
    std::string text(std::min(count, size()), '\0');
    Read(0, std::as_writable_bytes(std::span(text)));
    return text;
  }

  [[noreturn]] void CutOff(uint64_t needed) const {
    throw UserError("{} is cut off: it ends at byte {}, and must reach byte {}; copy it again",
                    name(), size(), needed);
  }

 private:
  MappedFile Map() const {
    try {
      return MappedFile(path_);
    } catch (const std::system_error& error) {
      throw UserError("cannot read {}: {}; check the path", name(), error.code().message());
    }
  }

  fs::path path_;
  MappedFile file_;
  int64_t resident_ = 0;
};

class TokenFile : public BinaryFile {
 public:
  TokenFile(const fs::path& path, int vocab_size) : BinaryFile(path), vocab_size_(vocab_size) {}

  template <typename Take>
  void ForEach(Stretch stretch, Take take) {
    const auto [offset, count, width, flags] = stretch;
    const uint64_t mask = ~uint64_t{0} >> (64 - 8 * width);
    for (int64_t done = 0; done < count; done += kBlockTokens) {
      const int64_t tokens = std::min(kBlockTokens, count - done);
      Read(offset + done * width, std::span(buffer_).first(tokens * width));
      for (int64_t i = 0; i < tokens; ++i) {
        uint64_t id = 0;
        std::memcpy(&id, &buffer_[i * width], sizeof(id));
        const uint64_t own_flags = id & flags;
        if ((id &= mask & ~flags) >= vocab_size_) Outside(id, offset + (done + i) * width);
        take(static_cast<int32_t>(id), own_flags);
        ++taken_;
      }
    }
  }

 private:
  static constexpr int64_t kBlockTokens = 1 << 16;

  [[noreturn]] void Outside(uint64_t id, int64_t offset) const {
    throw UserError(
        "{}: token {} (counted from 0, at byte {}) has the id {}, which is outside "
        "--vocab_size={}; give the size of the tokeniser that made the file{}",
        name(), taken_, offset, id, vocab_size_,
        id >= kMaxVocabSize ? ", or if it has bare tokens, a smaller --token_bytes" : "");
  }

  uint64_t vocab_size_;
  int64_t taken_ = 0;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kBlockTokens * sizeof(uint64_t));
};

void RequireSize(const BinaryFile& file, int64_t expected) {
  if (file.size() < expected) file.CutOff(expected);
  if (file.size() == expected) return;
  throw UserError("{} has {} bytes, but its tokens end at byte {}; copy it again", file.name(),
                  file.size(), expected);
}

std::optional<Stretch> AfterLlmcHeader(BinaryFile& file) {
  const int32_t magic = file.size() < 4 ? 0 : file.At<int32_t>(0);
  if (magic != 20240520 && magic != 20240801) return std::nullopt;
  const bool narrow = magic == 20240520;
  if (const auto version = file.At<int32_t>(4); version != (narrow ? 1 : 7)) {
    throw UserError("{} has llm.c's header, but the unknown version {} at byte 4; make it again",
                    file.name(), version);
  }
  return Stretch{kHeaderBytes, file.At<uint32_t>(8), narrow ? 2 : 4};
}

std::optional<Stretch> AfterNumpyHeader(BinaryFile& file) {
  if (file.Start(kNumpyMagic.size()) != kNumpyMagic) return std::nullopt;
  const std::string start = file.Start(256);
  static const std::regex kVector(
      R"('[<|][ui]([1248])', 'fortran_order': \w+, 'shape': \((\d{1,15}),\))");
  std::smatch match;
  if (!std::regex_search(start, match, kVector)) {
    throw UserError("{} is not a NumPy vector of little-endian integers; save its tokens as one",
                    file.name());
  }
  const int64_t offset =
      start[6] == 1 ? 10 + int64_t{file.At<uint16_t>(8)} : 12 + int64_t{file.At<uint32_t>(8)};
  return Stretch{offset, std::stoll(match[2]), std::stoi(match[1])};
}

void RefuseArchive(BinaryFile& file) {
  using Format = std::pair<std::string_view, std::string_view>;
  for (const auto& [start, name] : {Format("\x1F\x8B\x08", "gzip"),
                                    {"\x28\xB5\x2F\xFD", "zstd"},
                                    {"\xFD\x37zXZ", "xz"},
                                    {"BZh91AY", "bzip2"},
                                    {"PK\x03\x04", "zip, as .npz and .pt files are"}}) {
    if (file.Start(std::ssize(start)) != start) continue;
    throw UserError("{} is compressed with {}; unpack it first", file.name(), name);
  }
}

// Wide tokens that are read as narrow ones have zeros, or tiny ids, between the real ids.
bool SeemsToHaveWidth(BinaryFile& file, int width, int vocab_size) {
  constexpr int kLeastEvidence = 6;
  if (file.size() % width != 0) return false;
  int evidence = 0;
  for (int64_t place = 0; place < std::min<int64_t>(file.size() / width, 4096); ++place) {
    const uint64_t id = width == 8 ? file.At<uint64_t>(8 * place) : file.At<uint32_t>(4 * place);
    // The bound leaves room for a --vocab_size that is wrong too.
    if (id >= std::max<uint64_t>(vocab_size, UINT16_MAX)) return false;
    evidence += id > 1 && id <= UINT16_MAX ? 1 : 0;
  }
  return evidence >= kLeastEvidence;
}

Stretch BareTokens(BinaryFile& file, const TokenOptions& options) {
  const int width = options.bare_bytes;
  RefuseArchive(file);
  if (width == 0) {
    throw UserError(
        "{} has neither llm.c's header nor a Megatron .idx beside it. If it has bare tokens, give "
        "their size as --token_bytes=2, 4 or 8",
        file.name());
  }
  for (int wider = 8; wider > width; wider /= 2) {
    if (!SeemsToHaveWidth(file, wider, options.vocab_size)) continue;
    throw UserError("{0} seems to have {1} bytes a token; give --token_bytes={1}", file.name(),
                    wider);
  }
  if (file.size() % width != 0) file.CutOff(file.size() + width - file.size() % width);
  return {0, file.size() / width, width};
}

void RequireRoomForEos(const BinaryFile& file, int width, int32_t eos) {
  if (width > 2 || eos >> (8 * width) == 0) return;
  throw UserError(
      "--eos={} cannot occur in {}, whose tokens have {} byte(s); check --eos and --token_bytes. "
      "Tokens that were saved in too narrow a type must be made again",
      eos, file.name(), width);
}

int64_t TextBytesInHeader(BinaryFile& file) {
  return file.Start(16).ends_with(kTextBytesMark) ? file.At<int64_t>(16) : 0;
}

// Each token says whether it has a loss, and whether it ends a document or a conversation.
CopiedTokens CopyMarked(TokenFile& file, DocumentWriter& to) {
  constexpr uint64_t kUnscored = uint64_t{1} << 31;
  constexpr uint64_t kEndsDocument = 1 << 30;
  constexpr uint64_t kEndsConversation = 1 << 29;
  if (const auto version = file.At<int32_t>(4); version != 1) {
    throw UserError("{} has format version {}, but this deeppipe reads up to 1; use a newer one",
                    file.name(), version);
  }
  const Stretch tokens = {kHeaderBytes, file.At<uint32_t>(8), 4,
                          kUnscored | kEndsDocument | kEndsConversation};
  RequireSize(file, tokens.offset + tokens.count * tokens.width);
  const auto refuse = [&] {
    throw UserError("{}: the marks of document {} make no sense; make the file again", file.name(),
                    to.documents() + 1);
  };
  int64_t length = 0;
  int64_t scored = 0;
  bool opens_scored = false;
  file.ForEach(tokens, [&](int32_t id, uint64_t flags) {
    const bool has_loss = (flags & kUnscored) == 0;
    to.AddExactly(id, has_loss);
    if (length++ == 0) opens_scored = has_loss;
    scored += has_loss ? 1 : 0;
    if ((flags & ~kUnscored) == 0) return;
    const bool talks = (flags & kEndsConversation) != 0;
    if (scored == 0 || (talks && opens_scored)) refuse();
    talks ? to.EndConversation() : to.EndDocument();
    length = scored = 0;
  });
  if (length > 0) refuse();
  return {.text_bytes = TextBytesInHeader(file)};
}

// llm.c puts the end of sentence before each document, and others put it after.
CopiedTokens CopyStream(const fs::path& path, const TokenOptions& options, DocumentWriter& to) {
  TokenFile file(path, options.vocab_size);
  if (file.Start(kMarkedMagic.size()) == kMarkedMagic) return CopyMarked(file, to);
  std::optional<Stretch> tokens = AfterLlmcHeader(file);
  const int64_t text_bytes = tokens ? TextBytesInHeader(file) : 0;
  if (!tokens) tokens = AfterNumpyHeader(file);
  if (!tokens) tokens = BareTokens(file, options);
  RequireSize(file, tokens->offset + tokens->count * tokens->width);
  RequireRoomForEos(file, tokens->width, options.eos);
  std::optional<int32_t> last;
  bool has_eos = false;
  TurnWatch turns;
  int64_t place = 0;
  file.ForEach(*tokens, [&](int32_t id, uint64_t /*flags*/) {
    const bool first = !std::exchange(last, id);
    if (id != options.eos) turns.See(id, place++);
    if (id != options.eos) return to.Add(id);
    has_eos = true;
    place = 0;
    if (!first) to.EndDocument();
  });
  if (last != options.eos) to.EndDocument();
  // The script that counts the bytes never takes a text for an end of sentence.
  return {has_eos, text_bytes == 0 && turns.Suspects(), text_bytes};
}

struct MegatronIndex {
  static constexpr int64_t kLengths = 34;

  explicit MegatronIndex(BinaryFile& file) {
    constexpr std::array kWidths = {0, 1, 0, 0, 4, 8, 0, 0, 2};
    if (file.Start(kMegatronMagic.size()) != kMegatronMagic || file.At<uint64_t>(9) != 1) {
      throw UserError("{} does not start as a Megatron index of version 1 does; copy it again",
                      file.name());
    }
    const auto type = file.At<uint8_t>(17);
    width = type < kWidths.size() ? kWidths[type] : 0;
    if (width == 0) {
      throw UserError(
          "{} has the type {} at byte 17, which is not one for tokens; write uint16 or int32",
          file.name(), type);
    }
    // No file is as large as this bound, which keeps the sums below from overflowing.
    const auto count = [&](int offset) {
      return static_cast<int64_t>(std::min(file.At<uint64_t>(offset), uint64_t{1} << 56));
    };
    sequences = count(18);
    entries = count(26);
    offsets = kLengths + 4 * sequences;
    documents = offsets + 8 * sequences;
    if (documents + 8 * entries > file.size()) file.CutOff(documents + 8 * entries);
  }

  int width = 0;
  int64_t sequences = 0;
  int64_t entries = 0;
  int64_t offsets = 0;  // Where these two arrays start.
  int64_t documents = 0;
};

// The index alone says where documents end, so an end of sentence inside one ends nothing.
CopiedTokens CopyMegatron(const fs::path& path, const TokenOptions& options, DocumentWriter& to) {
  BinaryFile file(path);
  const MegatronIndex index(file);
  TokenFile tokens(fs::path(path).replace_extension(".bin"), options.vocab_size);
  RequireRoomForEos(tokens, index.width, options.eos);
  int64_t sequence = 0;
  int64_t end = 0;
  for (int64_t entry = 0; entry <= index.entries; ++entry) {
    const int64_t next =
        entry < index.entries ? file.At<int64_t>(index.documents + 8 * entry) : index.sequences;
    if (next < sequence || next > index.sequences) {
      throw UserError(
          "{}: document {} starts at sequence {}, which is out of order; copy the file again",
          file.name(), entry, next);
    }
    if (next == sequence && (entry == 0 || entry == index.entries)) continue;
    for (; sequence < next; ++sequence) {
      const Stretch own = {file.At<int64_t>(index.offsets + 8 * sequence),
                           file.At<int32_t>(MegatronIndex::kLengths + 4 * sequence), index.width};
      if (own.offset != end || own.count < 0) {
        throw UserError(
            "{}: sequence {} does not follow on from the one before; copy the file again",
            file.name(), sequence);
      }
      tokens.ForEach(own, [&](int32_t id, uint64_t /*flags*/) { to.Add(id); });
      end += own.count * own.width;
    }
    to.EndDocument();
  }
  RequireSize(tokens, end);
  return {};
}

}  // namespace

bool IsTokenFile(const fs::path& path) {
  const fs::path extension = path.extension();
  return extension == ".idx" || extension == ".npy" ||
         (extension == ".bin" && !fs::exists(fs::path(path).replace_extension(".idx")));
}

CopiedTokens CopyTokens(const fs::path& path, const TokenOptions& options, DocumentWriter& to) {
  if (HasCompressedName(path)) throw UserError("{} is compressed; unpack it first", path.string());
  if (IsJsonLines(path) || IsTextFile(path)) {
    throw UserError("{} is text; give --documents in place of --tokens", path.string());
  }
  return (path.extension() == ".idx" ? CopyMegatron : CopyStream)(path, options, to);
}

}  // namespace deeppipe
