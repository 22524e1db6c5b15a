#include "infer/passages.h"

#include <algorithm>

#include "data/text/text.h"

namespace deeppipe {
namespace {

// A full stop sooner than this is taken for an abbreviation's.
constexpr size_t kLeastSentenceBytes = 12;

bool IsAmong(int32_t character, std::u32string_view set) {
  return set.find(static_cast<char32_t>(character)) != std::u32string_view::npos;
}

// Chinese and Japanese put no space after their marks.
size_t SentenceBytes(std::string_view text) {
  bool ended = false;
  bool needs_space = true;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const int32_t character = TakeCharacter(rest);
    if (IsAmong(character, U"\"')»«”“’」』）")) continue;
    const bool wide = IsAmong(character, U"。！？");
    const bool mark = wide || IsAmong(character, U".!?…؟।");
    if (ended && !mark && at >= kLeastSentenceBytes && (character == ' ' || !needs_space))
      return at;
    ended = mark;
    needs_space = !wide;
  }
  return text.size();
}

std::string_view WithoutFirstSpace(std::string_view text) {
  return text.substr(text.starts_with(' ') ? 1 : 0);
}

// A place near the middle, or the text's end if it is one character.
size_t Middle(std::string_view text) {
  size_t middle = text.size() / 2;
  if (const size_t space = text.rfind(' ', middle); space != std::string_view::npos) return space;
  if (const size_t space = text.find(' ', middle); space != std::string_view::npos) return space;
  while (middle < text.size() && (middle == 0 || (text[middle] & 0xC0) == 0x80)) ++middle;
  return middle;
}

void AddHalved(std::string_view text, FunctionRef<bool(std::string_view)> fits,
               std::vector<std::string_view>& passages) {
  const size_t middle = fits(text) ? text.size() : Middle(text);
  if (middle == text.size()) return passages.push_back(text);
  AddHalved(text.substr(0, middle), fits, passages);
  AddHalved(WithoutFirstSpace(text.substr(middle)), fits, passages);
}

}  // namespace

std::vector<std::string_view> Passages(std::string_view line,
                                       FunctionRef<bool(std::string_view)> fits) {
  std::vector<std::string_view> passages;
  while (!line.empty()) {
    const size_t bytes = SentenceBytes(line);
    AddHalved(line.substr(0, bytes), fits, passages);
    line = WithoutFirstSpace(line.substr(bytes));
  }
  return passages;
}

}  // namespace deeppipe
