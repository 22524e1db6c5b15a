#include "data/corpus_file.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

static_assert(std::endian::native == std::endian::little, "Files are stored little-endian.");

struct FileHeader {
  std::array<char, 8> magic = {'D', 'P', 'S', 'H', 'A', 'R', 'D', '\n'};
  uint32_t version = 1;
  uint32_t token_bytes = 0;
  uint32_t pairs = 0;
  uint32_t tokens = 0;
  uint32_t longest = 0;  // Side.
};
static_assert(sizeof(FileHeader) == 28 && sizeof(IndexEntry) == 12);

uint32_t TokenBytes(int vocab_size) { return vocab_size <= 1 << 16 ? 2 : 4; }

}  // namespace

CorpusFileWriter::CorpusFileWriter(Options options) : options_(std::move(options)) {}

void CorpusFileWriter::Add(const Example& example) {
  const size_t width = TokenBytes(options_.vocab_size);
  const size_t start = tokens_.size();
  for (const std::vector<int32_t>* side : {&example.source, &example.target}) {
    CHECK(side->size() <= kMaxSideTokens);
    longest_ = std::max(longest_, static_cast<int>(side->size()));
    for (const int32_t id : *side) {
      for (size_t i = 0; i < width; ++i) tokens_.push_back(static_cast<std::byte>(id >> (8 * i)));
    }
  }
  index_.push_back({.offset = static_cast<uint32_t>(start / width),
                    .source = static_cast<uint16_t>(example.source.size()),
                    .target = static_cast<uint16_t>(example.target.size()),
                    .checksum = Crc32(std::span(tokens_).subspan(start))});
  if (static_cast<int64_t>(tokens_.size() / width) >= options_.file_tokens) Flush();
}

void CorpusFileWriter::Flush() {
  const uint32_t width = TokenBytes(options_.vocab_size);
  const FileHeader header{.token_bytes = width,
                          .pairs = static_cast<uint32_t>(index_.size()),
                          .tokens = static_cast<uint32_t>(tokens_.size() / width),
                          .longest = static_cast<uint32_t>(longest_)};
  const auto header_bytes = std::as_bytes(std::span(&header, 1));
  const auto index_bytes = std::as_bytes(std::span(index_));
  proto::CorpusManifest::File listed;
  listed.set_direction(options_.direction);
  listed.set_pairs(header.pairs);
  listed.set_checksum(Crc32(index_bytes, Crc32(header_bytes)));
  // With the checksum in the name, a new corpus's files can sit beside those that they replace.
  listed.set_file(fmt::format("{}.{}.{}.{:08x}.shard", options_.subset, options_.direction,
                              written_.size(), listed.checksum()));
  AtomicFile file(options_.folder / listed.file());
  file.Write(header_bytes);
  file.Write(index_bytes);
  file.Write(tokens_);
  file.Commit();
  written_.push_back(listed);
  index_.clear();
  tokens_.clear();
  longest_ = 0;
}

std::vector<proto::CorpusManifest::File> CorpusFileWriter::Finish() && {
  if (!index_.empty()) Flush();
  return std::move(written_);
}

MappedCorpusFile::MappedCorpusFile(const std::filesystem::path& folder,
                                   const proto::CorpusManifest::File& listed, int vocab_size)
    : path_(folder / listed.file()), vocab_size_(vocab_size) {
  Map();
  FileHeader header;
  std::memcpy(&header, bytes_.data(), sizeof(header));
  if (header.magic != FileHeader().magic) Damaged("it is not a file of a corpus");
  if (header.version > FileHeader().version) {
    throw UserError("{} has format version {}, from a newer deeppipe; upgrade, or prepare again",
                    path_.string(), header.version);
  }
  const size_t tokens_start = sizeof(header) + header.pairs * sizeof(IndexEntry);
  if (header.token_bytes != TokenBytes(vocab_size) || header.pairs != listed.pairs() ||
      bytes_.size() != tokens_start + size_t{header.tokens} * header.token_bytes) {
    Damaged("its size is wrong");
  }
  if (Crc32(bytes_.first(tokens_start)) != listed.checksum()) Damaged("its index has changed");
  index_ = {reinterpret_cast<const IndexEntry*>(&bytes_[sizeof(header)]), header.pairs};
  tokens_ = bytes_.subspan(tokens_start);
  longest_ = static_cast<int>(header.longest);
  for (const IndexEntry& entry : index_) {
    if (size_t{entry.offset} + entry.source + entry.target > header.tokens || entry.target == 0 ||
        std::max(entry.source, entry.target) > longest_) {
      Damaged("a pair is out of bounds");
    }
  }
  Release();
}

void MappedCorpusFile::Map() {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) Damaged(std::strerror(errno));
  struct stat status {};
  const size_t size = fstat(descriptor, &status) == 0 ? status.st_size : 0;
  void* const start = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  const int error = errno;
  close(descriptor);
  if (start != MAP_FAILED) mapping_.reset(start, [size](void* pages) { munmap(pages, size); });
  if (size <= sizeof(FileHeader)) Damaged("it is cut off");
  if (!mapping_) {
    throw std::system_error(error, std::generic_category(), "cannot map " + path_.string());
  }
  bytes_ = {static_cast<const std::byte*>(start), size};
}

void MappedCorpusFile::AppendTo(int64_t index, Example& example) const {
  const IndexEntry& entry = index_[index];
  const size_t width = TokenBytes(vocab_size_);
  const auto stored = tokens_.subspan(entry.offset * width, (entry.source + entry.target) * width);
  if (Crc32(stored) != entry.checksum) Damaged(fmt::format("pair {} has changed", index + 1));
  AppendSide(stored.first(entry.source * width), example.source);
  AppendSide(stored.last(entry.target * width), example.target);
}

void MappedCorpusFile::AppendSide(std::span<const std::byte> stored,
                                  std::vector<int32_t>& side) const {
  const size_t width = TokenBytes(vocab_size_);
  for (size_t at = 0; at < stored.size(); at += width) {
    uint32_t id = 0;
    for (size_t i = 0; i < width; ++i) id |= std::to_integer<uint32_t>(stored[at + i]) << (8 * i);
    if (std::cmp_greater_equal(id, vocab_size_)) Damaged("a token is not in the vocabulary");
    side.push_back(static_cast<int32_t>(id));
  }
}

void MappedCorpusFile::CheckPairs() const {
  Example example;
  for (int64_t i = 0; i < size(); ++i) {
    example.source.clear();
    example.target.clear();
    AppendTo(i, example);
  }
  Release();
}

void MappedCorpusFile::Release() const { madvise(mapping_.get(), bytes_.size(), MADV_DONTNEED); }

void MappedCorpusFile::Damaged(const std::string& how) const {
  throw UserError("{} is damaged: {}; copy the corpus again, or rerun `deeppipe prepare`",
                  path_.string(), how);
}

}  // namespace deeppipe
