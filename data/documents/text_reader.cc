#include "data/documents/text_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "data/text.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

using Take = FunctionRef<void(const DocumentPart&)>;

constexpr size_t kPartBytes = 1 << 16;
constexpr size_t kMaxRecordBytes = size_t{1} << 28;
constexpr std::string_view kByteOrderMark = "\uFEFF";

// The cut comes after a line, or else before a run of spaces, or else between two characters.
size_t FirstPartSize(std::string_view text) {
  if (text.size() <= kPartBytes) return text.size();
  const std::string_view most = text.substr(0, kPartBytes);
  if (const size_t end = most.rfind('\n'); end != std::string_view::npos) return end + 1;
  if (const size_t space = most.rfind(' '); space != std::string_view::npos) {
    if (const size_t end = most.find_last_not_of(' ', space); end < space) return end + 1;
  }
  size_t size = kPartBytes;
  while (size > kPartBytes - 3 && (text[size] & 0xC0) == 0x80) --size;
  return size;
}

// Returns the line after the text.
int64_t RequireUtf8(std::string_view text, const std::filesystem::path& path, int64_t line) {
  if (IsUtf8Text(text)) return line + std::ranges::count(text, '\n');
  for (; IsUtf8Text(text.substr(0, text.find('\n'))); ++line)
    text.remove_prefix(text.find('\n') + 1);
  throw UserError(
      "{}:{}: the bytes at this line are not UTF-8 text. Convert the file from its own encoding "
      "with iconv, or if it is compressed, end its name in .gz or .zst",
      path.string(), line);
}

void ReadWholeFile(const std::filesystem::path& path, Take take) {
  ByteReader reader(path);
  std::string text;
  int64_t line = 1;
  for (bool first = true, last = false; !last; first = false) {
    while (text.size() <= kPartBytes + kByteOrderMark.size() && reader.AppendTo(text, line)) {
    }
    if (first && text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    const std::string_view part = std::string_view(text).substr(0, FirstPartSize(text));
    line = RequireUtf8(part, path, line);
    last = part.size() == text.size();
    take({part, first, last});
    text.erase(0, part.size());
  }
}

void TakeRecord(std::string_view record, const std::filesystem::path& path, int64_t line,
                Take take) {
  RequireUtf8(record, path, line);
  if (IsBlank(record)) return;
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(record);
  } catch (const nlohmann::json::parse_error& error) {
    throw UserError(
        "{}:{}: the record is not valid JSON, at byte {}; put one whole object on each line",
        path.string(), line, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    throw UserError("{}:{}: the record has a number that is too large; remove it", path.string(),
                    line);
  }
  const auto field = json.find("text");
  if (field == json.end() || !field->is_string()) {
    throw UserError(
        R"({}:{}: the record has no string named "text"; write it as {{"text": "..."}})",
        path.string(), line);
  }
  std::string_view text = field->get_ref<const std::string&>();
  for (bool first = true; first || !text.empty(); first = false) {
    const size_t size = FirstPartSize(text);
    take({text.substr(0, size), first, size == text.size()});
    text.remove_prefix(size);
  }
}

void ReadRecords(const std::filesystem::path& path, Take take) {
  ByteReader reader(path);
  std::string text;
  int64_t line = 1;
  for (size_t searched = 0; reader.AppendTo(text, line); searched = text.size()) {
    size_t start = 0;
    for (size_t end = 0; (end = text.find('\n', searched)) != std::string::npos; searched = start) {
      TakeRecord(std::string_view(text).substr(start, end - start), path, line++, take);
      start = end + 1;
    }
    if (text.erase(0, start).size() <= kMaxRecordBytes) continue;
    throw UserError("{}:{}: the record is over the limit of {}; save that document as a .txt file",
                    path.string(), line, FormatBytes(kMaxRecordBytes));
  }
  TakeRecord(text, path, line, take);
}

}  // namespace

// Several public corpora name their files .json.gz or .json.zst.
bool IsJsonLines(const std::filesystem::path& path) {
  const std::string extension = InnerExtension(path);
  return extension == ".jsonl" || extension == ".ndjson" ||
         (extension == ".json" && IsCompressed(path));
}

bool IsTextFile(const std::filesystem::path& path) { return InnerExtension(path) == ".txt"; }

void ReadDocuments(const std::filesystem::path& path, Take take) {
  (IsJsonLines(path) ? ReadRecords : ReadWholeFile)(path, take);
}

}  // namespace deeppipe
