#include "data/text/text.h"

#include <poll.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr int32_t kMarkCharacter = 0xFEFF;
// Text below this, the first combining mark, is already in NFC.
constexpr int32_t kFirstCombining = 0x300;

bool CountsAsSpace(int32_t character) {
  return character <= ' ' || (character >= 0x7F && character <= 0x9F) || character == 0x2028 ||
         character == 0x2029;
}

const utf8proc_uint8_t* Utf8Bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

std::string ToNfc(std::string_view text) {
  utf8proc_uint8_t* composed = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(Utf8Bytes(text), std::ssize(text), &composed,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  if (size < 0) throw std::runtime_error(utf8proc_errmsg(size));
  const std::unique_ptr<void, void (*)(void*)> owner(composed, std::free);
  return {reinterpret_cast<const char*>(composed), static_cast<size_t>(size)};
}

std::string ShellQuoted(std::string_view word) {
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

// A format whose lines have more than a sentence. It is known by its name and its first line.
struct FieldedFormat {
  std::string_view extension;
  char sign;
  std::string_view name;
  std::string_view cure;
};
constexpr FieldedFormat kFieldedFormats[] = {
    {".tsv", '\t', "a table", "take out a column, as in: cut -f1"},
    {".csv", ',', "a table", "save one column of it as plain text"},
    {".jsonl", '{', "JSON", "take out its text, as in: jq -r .text"},
    {".ndjson", '{', "JSON", "take out its text, as in: jq -r .text"},
    {".sgm", '<', "markup", "take out its text"},
    {".tmx", '<', "markup", "take out its text"},
    {".xml", '<', "markup", "take out its text"}};

}  // namespace

bool IsUtf8Text(std::string_view text) {
  // Without a buffer, the library only checks the text and counts its characters.
  return text.find('\0') == std::string_view::npos &&
         utf8proc_decompose(Utf8Bytes(text), std::ssize(text), nullptr, 0, utf8proc_option_t{}) >=
             0;
}

int32_t TakeCharacter(std::string_view& text) {
  int32_t character = static_cast<unsigned char>(text.front());
  utf8proc_ssize_t size = 1;
  if (character >= 0x80) size = utf8proc_iterate(Utf8Bytes(text), std::ssize(text), &character);
  text.remove_prefix(size > 0 ? size : 1);
  return size > 0 ? character : -1;
}

void AppendCharacter(int32_t character, std::string& text) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data()));
}

std::string CleanText(std::string_view text) {
  std::string clean;
  clean.reserve(text.size());
  bool composed = true;
  while (!text.empty()) {
    const int32_t character = TakeCharacter(text);
    if (CountsAsSpace(character)) {
      if (!clean.empty() && clean.back() != ' ') clean.push_back(' ');
    } else if (character != kMarkCharacter) {
      AppendCharacter(character, clean);
      composed = composed && character < kFirstCombining;
    }
  }
  if (clean.ends_with(' ')) clean.pop_back();
  return composed ? clean : ToNfc(clean);
}

bool IsBlank(std::string_view text) {
  while (!text.empty()) {
    const int32_t character = TakeCharacter(text);
    if (!CountsAsSpace(character) && character != kMarkCharacter) return false;
  }
  return true;
}

LineReader::LineReader(ByteReader bytes, LineOptions options)
    : bytes_(std::move(bytes)), options_(options) {}

LineReader::LineReader(std::filesystem::path path, LineOptions options)
    : LineReader(ByteReader(std::move(path)), options) {}

LineReader LineReader::StandardInput(LineOptions options) {
  return {ByteReader::StandardInput(), options};
}

bool LineReader::Pauses() const {
  constexpr int kMilliseconds = 100;
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  return bytes_.is_standard_input() && unread_.find('\n') == std::string_view::npos &&
         poll(&input, 1, kMilliseconds) == 0;
}

bool LineReader::Next(std::string& line) {
  line.clear();
  bool ended = false;
  while (!ended) {
    if (unread_.empty()) unread_ = bytes_.Next(lines_);
    if (unread_.empty()) break;
    const size_t end = unread_.find('\n');
    ended = end != std::string_view::npos;
    line += unread_.substr(0, end);
    unread_.remove_prefix(ended ? end + 1 : unread_.size());
    if (std::ssize(line) > options_.max_bytes) {
      throw UserError("{}:{}: the line is over the limit of {}; put one sentence on each line",
                      path().string(), lines_ + 1, FormatBytes(options_.max_bytes));
    }
  }
  if (!ended && line.empty()) return false;
  ++lines_;
  if (!IsUtf8Text(line)) {
    throw UserError(
        "{}:{}: the bytes at this line are not UTF-8 text. Unpack the file if it is compressed "
        "with anything but gzip or zstd, or convert it from its own encoding with iconv",
        path().string(), lines_);
  }
  if (lines_ == 1) CheckFirstLine(line, ended);
  if (line.find(kByteOrderMark, lines_ == 1 ? 1 : 0) != std::string::npos) ++marked_lines_;
  return true;
}

void LineReader::CheckFirstLine(const std::string& line, bool ended) const {
  if (!ended && std::ranges::count(line, '\r') > 1) {
    throw UserError(
        "{0} ends its lines with CR alone; convert it with: tr '\\r' '\\n' < {1} > NEW_FILE",
        path().string(), ShellQuoted(path().string()));
  }
  if (options_.is_table) return;
  const std::string extension = InnerExtension(path());
  for (const FieldedFormat& format : kFieldedFormats) {
    if (extension != format.extension || line.find(format.sign) == std::string::npos) continue;
    throw UserError("{} is {}, where one sentence on each line is needed; {}", path().string(),
                    format.name, format.cure);
  }
}

}  // namespace deeppipe
