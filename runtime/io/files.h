// Whole-file reads, and writes that survive a crash.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

// Throws UserError if the file cannot be read or is longer than `max_bytes`.
std::string ReadFile(const std::filesystem::path& path, int64_t max_bytes);

// A file that takes its name only in Commit, whole and synced. Failures throw std::system_error.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void Write(std::span<const std::byte> bytes);
  void Write(std::string_view text) { Write(std::as_bytes(std::span(text))); }
  void Commit();

 private:
  void Sync();
  [[noreturn]] void Fail() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::vector<char> buffer_;
  std::FILE* file_;
  int64_t unsynced_bytes_ = 0;
};

void WriteFile(const std::filesystem::path& path, std::string_view contents);

// A log, which never ends the work that it records. If it cannot be written, it warns once, and
// keeps the bytes for the next try.
class AppendedFile {
 public:
  explicit AppendedFile(std::filesystem::path path);
  ~AppendedFile();
  AppendedFile(const AppendedFile&) = delete;
  AppendedFile& operator=(const AppendedFile&) = delete;

  // The bytes are with the operating system when this returns.
  void Append(std::string_view bytes);
  // And on the disk when this does.
  void Sync();

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::string waiting_;
  bool warned_ = false;
};

// Whether the folder's disk, and the user's quota on it, have room for that many more bytes.
bool HasRoom(const std::filesystem::path& folder, int64_t bytes);

// Makes the names in a folder durable.
void SyncFolder(const std::filesystem::path& folder);

// Creates a folder for a command's output, or throws UserError.
void CreateOutputFolder(const std::filesystem::path& folder);

// "1.5 GiB", for messages.
std::string FormatBytes(int64_t bytes);

}  // namespace deeppipe
