#include "data/text/python_json.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

namespace deeppipe {
namespace {

enum class Half { kNeither, kHigh, kLow };

// Of the escape at the text's start.
Half SurrogateHalf(std::string_view text) {
  unsigned code = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return Half::kNeither;
  std::from_chars(&text[2], &text[2] + 4, code, 16);
  return code >> 10 == 0x36 ? Half::kHigh : code >> 10 == 0x37 ? Half::kLow : Half::kNeither;
}

// Both move the token at the start of `text` to `strict`.

void TakeString(std::string_view& text, std::string& strict) {
  const auto copy = [&](size_t count) {
    strict += text.substr(0, count);
    text.remove_prefix(std::min(count, text.size()));
  };
  copy(1);
  while (copy(text.find_first_of("\\\"")), text.starts_with('\\')) {
    const Half half = SurrogateHalf(text);
    if (half == Half::kNeither) {
      copy(2);
    } else if (half == Half::kHigh && SurrogateHalf(text.substr(6)) == Half::kLow) {
      copy(12);
    } else {
      strict += "\\uFFFD";
      text.remove_prefix(6);
    }
  }
  copy(1);
}

void TakeWord(std::string_view& text, std::string& strict) {
  const std::string word(
      text.substr(0, std::max<size_t>(1, text.find_first_of("\",:[]{} \t\r\n"))));
  text.remove_prefix(word.size());
  char* end = nullptr;
  if (word == "NaN") {
    strict += "null";
  } else if (const double number = std::strtod(word.c_str(), &end);
             std::isinf(number) && *end == 0) {
    strict += number < 0 ? "-1.7976931348623157e308" : "1.7976931348623157e308";
  } else {
    strict += word;
  }
}

}  // namespace

std::string AsStrictJson(std::string_view text) {
  std::string strict;
  while (!text.empty()) (text.front() == '"' ? TakeString : TakeWord)(text, strict);
  return strict;
}

}  // namespace deeppipe
