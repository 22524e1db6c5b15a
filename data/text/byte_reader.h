// The one reader of users' text files, which may be compressed with gzip or zstd.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

// In lower case, and without the ending of a compressed file: "a.JSONL.gz" gives ".jsonl".
std::string InnerExtension(const std::filesystem::path& path);
bool HasCompressedName(const std::filesystem::path& path);

// Unpacks one format, whose file may be several members end to end.
class Unpacker;

// A file's first bytes say whether it is compressed. Every byte of one that is must belong to a
// whole member, so that damage never passes for the end of the text.
class ByteReader {
 public:
  // Throws UserError.
  explicit ByteReader(std::filesystem::path path);
  static ByteReader StandardInput();
  ByteReader(ByteReader&&) noexcept;
  ByteReader& operator=(ByteReader&&) noexcept;
  ~ByteReader();

  // The next bytes, which last until the next call. They are empty at the end. It waits for no more
  // than a pipe has. Throws UserError, which says that the fault comes after `lines` lines.
  std::string_view Next(int64_t lines);

  const std::filesystem::path& path() const { return path_; }
  bool is_standard_input() const { return file_.get() == stdin; }

 private:
  using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
  ByteReader(std::filesystem::path path, File file);
  [[noreturn]] void CannotRead() const;
  [[noreturn]] void Damaged(std::string_view format, int64_t lines) const;
  // Appends to `unread_`, and returns false at the end.
  bool ReadMore();
  void Recognise();

  std::filesystem::path path_;
  File file_;
  std::vector<char> raw_;
  std::string_view unread_;  // Of `raw_`.
  bool recognised_ = false;
  std::unique_ptr<Unpacker> unpacker_;  // Null for plain text.
  std::vector<char> plain_;
};

}  // namespace deeppipe
