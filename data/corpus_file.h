// The files that hold a prepared corpus's token ids. docs/data.md gives the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/examples.h"
#include "proto/corpus.pb.h"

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

// A file mapped into memory. Opening checks its header and index, and each read checks its pair;
// damage throws UserError.
class MappedCorpusFile final : public Examples {
 public:
  MappedCorpusFile(const std::filesystem::path& folder, const proto::CorpusManifest::File& listed,
                   int vocab_size);

  int64_t size() const override { return std::ssize(index_); }
  ExampleLengths Lengths(int64_t index) const override {
    return {.source = index_[index].source, .target = index_[index].target};
  }
  void AppendTo(int64_t index, Example& example) const override;
  int LengthBound() const override { return longest_; }

  // Checks every pair now.
  void CheckPairs() const;

 private:
  void Map();
  void AppendSide(std::span<const std::byte> stored, std::vector<int32_t>& side) const;
  // Takes the pages that a check touched out of this process's resident memory.
  void Release() const;
  [[noreturn]] void Damaged(const std::string& how) const;

  std::filesystem::path path_;
  int vocab_size_;
  std::shared_ptr<void> mapping_;
  std::span<const std::byte> bytes_;
  std::span<const IndexEntry> index_;
  std::span<const std::byte> tokens_;
  int longest_ = 0;
};

}  // namespace deeppipe
