#include "infer/quality.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iterator>
#include <regex>
#include <span>
#include <utility>
#include <vector>

#include "data/text/text.h"

namespace deeppipe {
namespace {

// Those that Python splits at, and that clean text can have.
bool IsSpace(int32_t character) {
  return std::u32string_view(U" \u00A0\u1680\u202F\u205F\u3000").find(character) !=
             std::u32string_view::npos ||
         (character >= 0x2000 && character <= 0x200A);
}

// Characters or words. Each is followed by a space, so that an n-gram is a piece of one string.
class Units {
 public:
  Units(std::string_view text, bool words) {
    while (!text.empty()) {
      const int32_t character = TakeCharacter(text);
      if (!IsSpace(character)) AppendCharacter(character, joined_);
      if (joined_.size() > starts_.back() && (!words || IsSpace(character) || text.empty())) {
        joined_ += ' ';
        starts_.push_back(joined_.size());
      }
    }
  }

  std::vector<std::string_view> SortedGrams(size_t n) const {
    std::vector<std::string_view> grams;
    for (size_t i = 0; i + n < starts_.size(); ++i) {
      grams.emplace_back(&joined_[starts_[i]], starts_[i + n] - starts_[i]);
    }
    std::ranges::sort(grams);
    return grams;
  }

 private:
  std::string joined_;
  std::vector<size_t> starts_ = {0};
};

Quality::Counts Compare(const Units& translation, const Units& reference, size_t n) {
  const std::vector<std::string_view> ours = translation.SortedGrams(n);
  const std::vector<std::string_view> theirs = reference.SortedGrams(n);
  std::vector<std::string_view> both;
  std::ranges::set_intersection(ours, theirs, std::back_inserter(both));
  return {std::ssize(ours), std::ssize(theirs), std::ssize(both)};
}

void AddTo(Quality::Counts& sum, const Quality::Counts& more) {
  sum = {sum.translated + more.translated, sum.in_reference + more.in_reference,
         sum.matched + more.matched};
}

// The tokeniser of WMT's script mteval-v13a. It parts punctuation from words, but not within a
// number.
std::string Tokenise(const std::string& line) {
  static const std::pair<std::regex, const char*> kRules[] = {
      {std::regex("<skipped>"), ""},
      {std::regex("&quot;"), "\""},
      {std::regex("&amp;"), "&"},
      {std::regex("&lt;"), "<"},
      {std::regex("&gt;"), ">"},
      {std::regex(R"([!"#$%&()*+/:;<=>?@\[\\\]^_`{|}~])"), " $& "},
      {std::regex("([^0-9])([.,])"), "$1 $2 "},
      {std::regex("([.,])([^0-9])"), " $1 $2"},
      {std::regex("([0-9])-"), "$1 - "}};
  std::string text = " " + line + " ";
  for (const auto& [pattern, replacement] : kRules) {
    text = std::regex_replace(text, pattern, replacement);
  }
  return text;
}

double Ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

}  // namespace

bool SuitsBleu(std::string_view language) {
  // Korean has spaces, but its usual BLEU goes by morphemes.
  constexpr std::string_view kOthers[] = {"zh", "zho", "cmn", "yue", "ja", "jpn",
                                          "ko", "kor", "th",  "tha", "lo", "lao",
                                          "km", "khm", "my",  "mya", "bo"};
  std::string code(language.substr(0, language.find_first_of("-_")));
  for (char& letter : code) letter = static_cast<char>(std::tolower(letter));
  return std::ranges::find(kOthers, code) == std::end(kOthers);
}

void Quality::Add(const std::string& translation, const std::string& reference) {
  const Units characters[] = {{translation, false}, {reference, false}};
  for (size_t i = 0; i < characters_.size(); ++i) {
    const Counts counts = Compare(characters[0], characters[1], i + 1);
    if (counts.in_reference > 0) AddTo(characters_[i], counts);
  }
  const Units words[] = {{Tokenise(translation), true}, {Tokenise(reference), true}};
  for (size_t i = 0; i < words_.size(); ++i) AddTo(words_[i], Compare(words[0], words[1], i + 1));
}

// Recall counts four times as much as precision. Each is a mean over the lengths that occur.
double Quality::Chrf() const {
  double precision = 0;
  double recall = 0;
  int lengths = 0;
  for (const Counts& counts : characters_) {
    if (counts.translated == 0) continue;
    precision += Ratio(counts.matched, counts.translated);
    recall += Ratio(counts.matched, counts.in_reference);
    ++lengths;
  }
  return precision == 0 ? 0 : 100 * 5 * precision * recall / (4 * precision + recall) / lengths;
}

// The first length without a match counts half a match, the next a quarter, and so on.
double Quality::Bleu() const {
  if (words_.front().matched == 0 || words_.back().translated == 0) return 0;
  double log_product = 0;
  double smoothed = 1;
  for (const Counts& counts : words_) {
    if (counts.matched == 0) smoothed /= 2;
    log_product += std::log(counts.matched == 0 ? smoothed * Ratio(1, counts.translated)
                                                : Ratio(counts.matched, counts.translated));
  }
  const double brevity = std::min(0.0, 1 - Ratio(words_[0].in_reference, words_[0].translated));
  return 100 * std::exp(brevity + log_product / static_cast<double>(words_.size()));
}

}  // namespace deeppipe
