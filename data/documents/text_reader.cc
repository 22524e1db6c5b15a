#include "data/documents/text_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "data/text/python_json.h"
#include "data/text/text.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

using Take = FunctionRef<void(const DocumentPart&)>;

constexpr size_t kPartBytes = 1 << 16;
constexpr size_t kMaxRecordBytes = size_t{1} << 28;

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

void RequireUtf8(std::string_view text, const std::filesystem::path& path, int64_t line) {
  if (IsUtf8Text(text)) return;
  throw UserError(
      "{}:{}: the bytes at this line are not UTF-8 text. Unpack the file if it is compressed with "
      "anything but gzip or zstd, or convert it from its own encoding with iconv",
      path.string(), line);
}

// Cuts documents into parts as their text arrives.
class PartCutter {
 public:
  explicit PartCutter(Take take) : take_(take) {}

  void Add(std::string_view text) {
    for (; !text.empty(); text.remove_prefix(std::min(kPartBytes, text.size()))) {
      text_ += text.substr(0, kPartBytes);
      while (text_.size() > kPartBytes) Pass(FirstPartSize(text_));
    }
  }
  void AddPrompt(std::string_view text) {
    in_prompt_ = true;
    Add(text);
    if (!text_.empty()) Pass(text_.size());
    in_prompt_ = false;
  }
  void EndDocument() { Pass(text_.size()); }
  // Whether the document has nothing but whitespace so far.
  bool blank() const { return first_ && IsBlank(text_); }

 private:
  void Pass(size_t size) {
    const bool last = size == text_.size() && !in_prompt_;
    take_({std::string_view(text_).substr(0, size), std::exchange(first_, last), last, in_prompt_});
    text_.erase(0, size);
  }

  Take take_;
  std::string text_;
  bool first_ = true;
  bool in_prompt_ = false;
};

// Gives each line with its LF. If a line passes `most_bytes`, `take` is given its start, and
// returns how much of that it has used.
void ForEachLine(const std::filesystem::path& path, size_t most_bytes,
                 FunctionRef<size_t(std::string_view text, int64_t line, bool whole)> take) {
  ByteReader reader(path);
  std::string text;
  int64_t line = 1;
  for (std::string_view more; !(more = reader.Next(line - 1)).empty();) {
    size_t start = 0;
    size_t end = text.size();
    text += more;
    for (; (end = text.find('\n', end)) != std::string::npos; start = ++end) {
      take(std::string_view(text).substr(start, end + 1 - start), line++, true);
    }
    text.erase(0, start);
    while (text.size() > most_bytes) text.erase(0, take(text, line, false));
  }
  take(text, line, true);
}

bool SeparatesDocuments(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
  return line == kEndOfText || line == "<|end_of_text|>";
}

void ReadPlainText(const std::filesystem::path& path, Take take) {
  PartCutter cutter(take);
  bool starts_line = true;
  bool separated = false;
  ForEachLine(path, kPartBytes, [&](std::string_view text, int64_t line, bool whole) {
    if (!whole) text = text.substr(0, FirstPartSize(text));
    const size_t taken = text.size();
    RequireUtf8(text, path, line);
    if (line == 1 && starts_line && text.starts_with(kByteOrderMark)) {
      text.remove_prefix(kByteOrderMark.size());
    }
    if (std::exchange(starts_line, whole) && whole && SeparatesDocuments(text)) {
      cutter.EndDocument();
      separated = true;
    } else {
      cutter.Add(text);
    }
    return taken;
  });
  if (!separated || !cutter.blank()) cutter.EndDocument();
}

nlohmann::json ParseRecord(std::string_view record, const std::string& place) {
  nlohmann::json json = nlohmann::json::parse(record, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) json = nlohmann::json::parse(AsStrictJson(record), nullptr, false);
  if (json.is_object()) return json;
  if (CleanText(record.substr(0, record.find_first_of("{\""))).starts_with('[')) {
    throw UserError(
        "{}: this is a JSON array, where one object on each line is needed; convert the file with: "
        "jq -c '.[]'",
        place);
  }
  if (!json.is_discarded()) {
    throw UserError(R"({}: the record is a {}, and not an object; write it as {{"text": "..."}})",
                    place, json.type_name());
  }
  throw UserError("{}: the record is not valid JSON; put one whole object on each line", place);
}

// A null counts as missing, since a table with two kinds of record is saved so.
void AddRecord(const nlohmann::json& json, const std::string& place, PartCutter& cutter) {
  const auto has = [&](const char* name) { return json.contains(name) && !json[name].is_null(); };
  const auto string = [&](const char* name) -> const std::string& {
    if (has(name) && json[name].is_string()) return json[name].get_ref<const std::string&>();
    throw UserError(
        R"({}: the record has no string named "{}"; write it as {{"text": "..."}}, or as )"
        R"({{"prompt": "...", "completion": "..."}})",
        place, name);
  };
  const bool answers = has("prompt") && has("completion");
  if (has("text") && (answers || has("messages"))) {
    throw UserError(R"({}: the record has both "text" and "{}"; keep the one that is to be learnt)",
                    place, answers ? "completion" : "messages");
  }
  if (has("messages")) {
    throw UserError(
        R"({}: "messages" need a chat template; turn them into tokens with tools/tokenize_text.py, )"
        R"(or write each as {{"prompt": "...", "completion": "..."}})",
        place);
  }
  if (has("text") || (!has("prompt") && !has("completion"))) return cutter.Add(string("text"));
  cutter.AddPrompt(string("prompt"));
  cutter.Add(string("completion"));
}

void ReadRecords(const std::filesystem::path& path, Take take) {
  PartCutter cutter(take);
  ForEachLine(path, kMaxRecordBytes, [&](std::string_view record, int64_t line, bool whole) {
    const std::string place = fmt::format("{}:{}", path.string(), line);
    if (!whole) {
      throw UserError(
          "{}: the record is over the limit of {}; {}", place, FormatBytes(kMaxRecordBytes),
          record.starts_with('[') ? "if the file is a JSON array, convert it with: jq -c '.[]'"
                                  : "save that document as a .txt file");
    }
    RequireUtf8(record, path, line);
    if (IsBlank(record)) return record.size();
    AddRecord(ParseRecord(record, place), place, cutter);
    cutter.EndDocument();
    return record.size();
  });
}

}  // namespace

// Several public corpora name their files .json.gz or .json.zst.
bool IsJsonLines(const std::filesystem::path& path) {
  const std::string extension = InnerExtension(path);
  return extension == ".jsonl" || extension == ".ndjson" ||
         (extension == ".json" && HasCompressedName(path));
}

bool IsTextFile(const std::filesystem::path& path) { return InnerExtension(path) == ".txt"; }

void ReadDocuments(const std::filesystem::path& path, Take take) {
  (IsJsonLines(path) ? ReadRecords : ReadPlainText)(path, take);
}

}  // namespace deeppipe
