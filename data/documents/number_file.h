// A file of whole numbers, in blocks that each have a checksum. A corpus of documents keeps its
// tokens in one, its documents' ends in another, and any marks in a third. docs/formats.md gives
// the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "proto/corpus.pb.h"
#include "runtime/io/files.h"
#include "runtime/io/mapped_file.h"

namespace deeppipe {

class NumberWriter {
 public:
  // `stem` begins the file's name, and each number takes `width` bytes.
  NumberWriter(const std::filesystem::path& stem, int width);

  void Add(uint64_t number);
  int64_t size() const { return size_; }
  proto::CorpusManifest::File Finish() &&;

 private:
  void EndBlock();

  std::filesystem::path stem_;
  int width_;
  AtomicFile file_;
  std::vector<std::byte> block_;
  size_t used_ = 0;
  int64_t blocks_ = 0;
  int64_t size_ = 0;
  uint32_t checksum_ = 0;
};

// Each read checks its blocks, since the file may change at any time. Damage throws UserError.
class NumberFile {
 public:
  NumberFile(const std::filesystem::path& folder, const proto::CorpusManifest::File& listed,
             int width);

  int64_t size() const { return size_; }
  void Read(int64_t first, std::span<uint64_t> numbers) const;
  // Takes what was read out of the process's resident memory.
  void Release() const { file_.Release(); }
  [[noreturn]] void Damaged(const std::string& how) const;

 private:
  std::filesystem::path path_;
  int64_t size_;
  int width_;
  MappedFile file_;
};

}  // namespace deeppipe
