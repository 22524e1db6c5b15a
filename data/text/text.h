// Turns a user's file into clean lines of UTF-8.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "data/text/byte_reader.h"

namespace deeppipe {

// A corpus may have a long line, which is dropped. A model's input is all encoded, and so has less.
inline constexpr int64_t kMaxLineBytes = 16 << 20;
inline constexpr int64_t kMaxInputLineBytes = 256 << 10;

inline constexpr std::string_view kByteOrderMark = "\uFEFF";

// Whether the text is valid UTF-8 and has no NUL. UTF-16 would often pass for UTF-8 with NULs.
bool IsUtf8Text(std::string_view text);

// Removes the first character of `text`, which is not empty, and returns it; -1 if it is not UTF-8.
int32_t TakeCharacter(std::string_view& text);
void AppendCharacter(int32_t character, std::string& text);

// NFC, without byte-order marks, with each run of spaces, control characters and line separators
// as one space, and with no space at either end.
std::string CleanText(std::string_view text);
// Whether CleanText would leave nothing.
bool IsBlank(std::string_view text);

struct LineOptions {
  bool is_table = false;  // If not, a file whose name says that it has fields is refused.
  int64_t max_bytes = kMaxLineBytes;
};

// The lines of a plain or compressed file. Only LF ends a line. Throws UserError for a file that is
// unreadable or not UTF-8, and for a line that is over the limit.
class LineReader {
 public:
  explicit LineReader(std::filesystem::path path, LineOptions options = {});
  static LineReader StandardInput(LineOptions options);

  // Reads a line, not yet cleaned. False at the end.
  bool Next(std::string& line);
  // Whether Next would now have to wait for a person or a slow program.
  bool Pauses() const;

  const std::filesystem::path& path() const { return bytes_.path(); }
  int64_t lines() const { return lines_; }
  // Of those lines, the ones with a byte-order mark anywhere but at the file's start.
  int64_t marked_lines() const { return marked_lines_; }

 private:
  LineReader(ByteReader bytes, LineOptions options);
  void CheckFirstLine(const std::string& line, bool ended) const;

  ByteReader bytes_;
  std::string_view unread_;
  int64_t lines_ = 0;
  int64_t marked_lines_ = 0;
  LineOptions options_;
};

}  // namespace deeppipe
