// Reads a file through a mapping, and survives if another program cuts the file short meanwhile.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace deeppipe {

class MappedFile {
 public:
  // Throws std::system_error.
  explicit MappedFile(const std::filesystem::path& path);

  // As it was on opening.
  size_t size() const { return size_; }
  // Fills `bytes` from `offset` on. Returns false if the file does not have them, or no longer
  // does.
  bool Read(size_t offset, std::span<std::byte> bytes) const;
  // Takes the pages that were read out of this process's resident memory.
  void Release() const;

 private:
  size_t size_ = 0;
  std::shared_ptr<std::byte> pages_;
};

}  // namespace deeppipe
