#include "data/corpus_file.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <utility>

#include "data/shard_file.h"
#include "data/vocabulary.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

struct FileHeader {
  std::array<char, 8> magic = {'D', 'P', 'S', 'H', 'A', 'R', 'D', '\n'};
  uint32_t version = 1;
  uint32_t token_bytes = 0;
  uint32_t pairs = 0;
  uint32_t tokens = 0;
  uint32_t longest = 0;  // Side.
};
static_assert(sizeof(FileHeader) == 28 && sizeof(IndexEntry) == 12);

size_t EntryOffset(int64_t index) { return sizeof(FileHeader) + index * sizeof(IndexEntry); }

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
                                   const proto::CorpusManifest::File& listed, int vocab_size,
                                   Framing framing)
    : path_(folder / listed.file()),
      vocab_size_(vocab_size),
      framing_(framing),
      file_(MapShard(path_)) {
  FileHeader header;
  Read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != FileHeader().magic) Damaged("it is not a file of a corpus");
  CheckShardVersion(path_, header.version, FileHeader().version);
  pairs_ = header.pairs;
  tokens_ = header.tokens;
  longest_ = static_cast<int>(std::min<uint32_t>(header.longest, kMaxSideTokens));
  if (std::cmp_not_equal(header.token_bytes, TokenBytes(vocab_size)) || pairs_ != listed.pairs() ||
      file_.size() != EntryOffset(pairs_) + tokens_ * header.token_bytes) {
    Damaged("its size is wrong");
  }
  CheckIndex(Crc32(std::as_bytes(std::span(&header, 1))), listed.checksum());
  file_.Release();
}

void MappedCorpusFile::Read(size_t offset, std::span<std::byte> bytes) const {
  if (!file_.Read(offset, bytes)) Damaged("it is cut off");
}

void MappedCorpusFile::CheckIndex(uint32_t header_checksum, uint32_t expected) const {
  constexpr int64_t kBlockEntries = 4096;
  uint32_t checksum = header_checksum;
  std::vector<IndexEntry> block;
  for (int64_t first = 0; first < pairs_; first += kBlockEntries) {
    block.resize(std::min(kBlockEntries, pairs_ - first));
    Read(EntryOffset(first), std::as_writable_bytes(std::span(block)));
    checksum = Crc32(std::as_bytes(std::span(block)), checksum);
    for (const IndexEntry& entry : block) CheckEntry(entry);
  }
  if (checksum != expected) Damaged("its index has changed");
}

void MappedCorpusFile::CheckEntry(const IndexEntry& entry) const {
  if (size_t{entry.offset} + entry.source + entry.target > tokens_ || entry.target == 0 ||
      std::max(entry.source, entry.target) > longest_ ||
      (framing_.stored_with_tag && entry.source < 2)) {
    Damaged("a pair is out of bounds");
  }
}

IndexEntry MappedCorpusFile::Entry(int64_t index) const {
  IndexEntry entry;
  Read(EntryOffset(index), std::as_writable_bytes(std::span(&entry, 1)));
  CheckEntry(entry);
  return entry;
}

ExampleLengths MappedCorpusFile::Lengths(int64_t index) const {
  const IndexEntry entry = Entry(index);
  return {.source = entry.source + AddedTags(), .target = entry.target};
}

void MappedCorpusFile::AppendTo(int64_t index, Example& example) const {
  const IndexEntry entry = Entry(index);
  const size_t width = TokenBytes(vocab_size_);
  const size_t start = EntryOffset(pairs_) + entry.offset * width;
  const size_t bytes = (entry.source + entry.target) * width;
  if (framing_.tag) example.source.push_back(*framing_.tag);
  uint32_t checksum = 0;
  uint32_t highest = 0;
  int place = 0;
  std::array<std::byte, 1024> buffer;  // NOLINT(*-member-init): Read fills what is used.
  for (size_t done = 0; done < bytes; done += buffer.size()) {
    const auto block = std::span(buffer).first(std::min(buffer.size(), bytes - done));
    Read(start + done, block);
    checksum = Crc32(block, checksum);
    for (size_t at = 0; at < block.size(); at += width, ++place) {
      uint32_t id = 0;
      for (size_t i = 0; i < width; ++i) id |= std::to_integer<uint32_t>(block[at + i]) << (8 * i);
      highest = std::max(highest, id);
      if (place == 0 && framing_.stored_with_tag) continue;
      (place < entry.source ? example.source : example.target).push_back(static_cast<int32_t>(id));
    }
  }
  if (checksum != entry.checksum) Damaged(fmt::format("pair {} has changed", index + 1));
  if (std::cmp_greater_equal(highest, vocab_size_)) Damaged("a token is not in the vocabulary");
  if (!framing_.eos) return;
  if (entry.source > 0) example.source.back() = *framing_.eos;
  example.target.back() = *framing_.eos;
}

void MappedCorpusFile::CheckPairs() const {
  Example example;
  for (int64_t i = 0; i < size(); ++i) {
    example.Clear();
    AppendTo(i, example);
  }
  file_.Release();
}

void MappedCorpusFile::Damaged(const std::string& how) const { RefuseDamagedShard(path_, how); }

}  // namespace deeppipe
