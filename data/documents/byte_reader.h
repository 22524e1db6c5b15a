// Reads a file that may be compressed with gzip, or with zstd if its name ends in .zst or .zstd.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct gzFile_s;
struct ZSTD_DCtx_s;

namespace deeppipe {

// In lower case, and without the ending of a compressed file: "a.JSONL.gz" gives ".jsonl".
std::string InnerExtension(const std::filesystem::path& path);
bool IsCompressed(const std::filesystem::path& path);

class ByteReader {
 public:
  // Throws UserError.
  explicit ByteReader(std::filesystem::path path);

  // Appends the next bytes, and returns false at the end. Throws UserError, whose message has
  // `line` as the place.
  bool AppendTo(std::string& text, int64_t line);

 private:
  size_t ReadRaw(std::vector<char>& to, int64_t line);
  size_t Unpack(int64_t line);

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::unique_ptr<ZSTD_DCtx_s, size_t (*)(ZSTD_DCtx_s*)> zstd_;
  std::vector<char> plain_;
  std::vector<char> packed_;
  std::string_view unread_;   // Of `packed_`.
  bool after_frame_ = false;  // The only place at which the file may end.
};

}  // namespace deeppipe
