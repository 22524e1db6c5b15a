#include "data/model_input.h"

#include <charconv>
#include <sstream>

#include "data/documents/text_reader.h"
#include "data/text/text.h"
#include "runtime/error.h"

namespace deeppipe {

std::vector<InputText> ReadTexts(const std::filesystem::path& path) {
  std::vector<InputText> texts;
  if (IsJsonLines(path)) {
    ReadDocuments(path, [&](const DocumentPart& part) {
      InputText& own = part.first ? texts.emplace_back() : texts.back();
      (part.is_prompt ? own.prompt : own.text) += part.text;
    });
    return texts;
  }
  LineReader reader(path, {.max_bytes = kMaxInputLineBytes});
  for (std::string line; reader.Next(line); texts.push_back({.text = line})) {
    if (texts.empty() && line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.ends_with('\r')) line.pop_back();
  }
  return texts;
}

std::vector<std::vector<int32_t>> ReadIdLines(const std::filesystem::path& path, int vocab_size) {
  std::vector<std::vector<int32_t>> lines;
  LineReader reader(path);
  for (std::string line; reader.Next(line);) {
    std::vector<int32_t>& ids = lines.emplace_back();
    std::istringstream words(CleanText(line));
    for (std::string word; words >> word;) {
      int32_t& id = ids.emplace_back(-1);
      const char* end = word.data() + word.size();
      if (std::from_chars(word.data(), end, id).ptr == end && id >= 0 && id < vocab_size) continue;
      throw UserError(
          "{}:{}: \"{:.40}\" is not one of the model's token ids; write numbers from 0 to {}, with "
          "spaces between them",
          path.string(), reader.lines(), word, vocab_size - 1);
    }
  }
  return lines;
}

}  // namespace deeppipe
