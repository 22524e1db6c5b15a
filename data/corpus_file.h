// The files that hold a prepared corpus's token ids. docs/formats.md gives the format.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/examples.h"
#include "proto/corpus.pb.h"
#include "runtime/io/mapped_file.h"

namespace deeppipe {

inline constexpr int kMaxSideTokens = UINT16_MAX;

struct IndexEntry {
  uint32_t offset = 0;  // In tokens. The target follows the source.
  uint16_t source = 0;
  uint16_t target = 0;
  uint32_t checksum = 0;  // Of the pair's tokens, as stored.
};

// Writes the examples of one subset and direction, as however many files they need.
class CorpusFileWriter {
 public:
  struct Options {
    std::filesystem::path folder;
    std::string subset;
    std::string direction;
    int vocab_size = 0;
    int64_t file_tokens = int64_t{1} << 25;  // A file ends once it has this many.
  };
  explicit CorpusFileWriter(Options options);

  void Add(const Example& example);
  std::vector<proto::CorpusManifest::File> Finish() &&;

 private:
  void Flush();

  Options options_;
  std::vector<IndexEntry> index_;
  std::vector<std::byte> tokens_;
  int longest_ = 0;
  std::vector<proto::CorpusManifest::File> written_;
};

// The special tokens with which a model wants the pairs of a file.
struct Framing {
  bool stored_with_tag = false;  // If so, `tag` takes its place.
  std::optional<int32_t> tag;
  std::optional<int32_t> eos;  // Without it, the stored one stays.
};

// A file mapped into memory. Opening checks its header and index, and each read checks its pair,
// since the file may change at any time. Damage throws UserError.
class MappedCorpusFile final : public Examples {
 public:
  MappedCorpusFile(const std::filesystem::path& folder, const proto::CorpusManifest::File& listed,
                   int vocab_size, Framing framing = {});

  int64_t size() const override { return pairs_; }
  ExampleLengths Lengths(int64_t index) const override;
  void AppendTo(int64_t index, Example& example) const override;
  int LengthBound() const override { return longest_ + std::max(0, AddedTags()); }

  // Checks every pair now.
  void CheckPairs() const;

 private:
  int AddedTags() const { return (framing_.tag ? 1 : 0) - (framing_.stored_with_tag ? 1 : 0); }
  void Read(size_t offset, std::span<std::byte> bytes) const;
  void CheckIndex(uint32_t header_checksum, uint32_t expected) const;
  void CheckEntry(const IndexEntry& entry) const;
  IndexEntry Entry(int64_t index) const;
  [[noreturn]] void Damaged(const std::string& how) const;

  std::filesystem::path path_;
  int vocab_size_;
  Framing framing_;
  MappedFile file_;
  int64_t pairs_ = 0;
  size_t tokens_ = 0;
  int longest_ = 0;
};

}  // namespace deeppipe
