#include "data/prepare/cell_survey.h"

#include <algorithm>
#include <charconv>

#include "data/text/text.h"

namespace deeppipe {
namespace {

bool InQuotes(std::string_view cell) {
  return cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"');
}

}  // namespace

std::string_view Trimmed(std::string_view cell) {
  if (cell.starts_with(kByteOrderMark)) cell.remove_prefix(kByteOrderMark.size());
  cell.remove_prefix(std::min(cell.find_first_not_of(" \r"), cell.size()));
  return cell.substr(0, cell.find_last_not_of(" \r") + 1);
}

std::string Unquoted(std::string_view cell) {
  if (!InQuotes(cell)) return std::string(cell);
  std::string text;
  for (size_t at = 1; at + 1 < cell.size(); ++at) {
    text += cell[at];
    if (cell[at] == '"' && cell[at + 1] == '"') ++at;
  }
  return text;
}

bool IsPlaceholder(std::string_view cell, std::string_view other, bool in_table) {
  constexpr std::string_view kNeverText[] = {"NULL", "\\N",    "#N/A",   "<NA>",
                                             "NaN",  "(null)", "[NULL]", "<NULL>"};
  constexpr std::string_view kAlsoWords[] = {"None", "null", "nan", "NA",
                                             "N/A",  "n/a",  "nil", "undefined"};
  const bool is_tag =
      cell.size() > 4 && cell.starts_with("__") && cell.ends_with("__") &&
      std::ranges::all_of(cell, [](char c) { return c == '_' || (c >= 'A' && c <= 'Z'); });
  return is_tag || std::ranges::count(kNeverText, cell) > 0 ||
         (std::ranges::count(kAlsoWords, cell) > 0 &&
          std::ranges::count(other, ' ') >= (in_table ? 1 : 3));
}

void QuotingSurvey::Add(std::string_view cell) {
  if (cell.empty()) return;
  const bool quoted = InQuotes(cell);
  ++(quoted ? quoted_ : plain_);
  if (cell.find(',') != std::string_view::npos) ++(quoted ? quoted_with_comma_ : plain_with_comma_);
  const std::string_view inside = quoted ? cell.substr(1, cell.size() - 2) : cell;
  for (size_t at = 0; (at = inside.find('"', at)) != std::string_view::npos; at += 2) {
    (quoted && inside.substr(at, 2) == "\"\"" ? doubles_a_quote_ : has_bare_quote_) = true;
  }
}

// Libraries quote either every cell or those with a quote, and Excel also quotes those with a
// comma.
bool QuotingSurvey::Quoted() const {
  const bool by_commas = quoted_with_comma_ == quoted_ && plain_with_comma_ == 0;
  return !has_bare_quote_ && (doubles_a_quote_ || plain_ == 0 || by_commas);
}

void RepeatSurvey::Add(std::string_view cell) {
  constexpr size_t kCounters = 64;
  constexpr size_t kMostLabelBytes = 200;
  if (cell.empty()) return;
  ++rows_;
  if (cell.size() > kMostLabelBytes) return;
  if (const auto counted = counts_.find(cell); counted != counts_.end()) {
    ++counted->second;
  } else if (counts_.size() < kCounters) {
    counts_.emplace(cell, 1);
  } else {
    for (auto each = counts_.begin(); each != counts_.end();) {
      each = --each->second == 0 ? counts_.erase(each) : std::next(each);
    }
  }
}

std::optional<std::string> RepeatSurvey::Label() const {
  constexpr int64_t kFewestRepeats = 5;
  for (const auto& [cell, count] : counts_) {
    const double share = cell.find(' ') == std::string::npos ? 0.25 : 0.75;
    if (count >= kFewestRepeats &&
        static_cast<double>(count) >= share * static_cast<double>(rows_)) {
      return cell;
    }
  }
  return std::nullopt;
}

void NumberingSurvey::Add(std::string_view cell) {
  if (!rises_ || cell.empty()) return;
  int64_t number = -1;
  const char* end = cell.data() + cell.size();
  rises_ = std::from_chars(cell.data(), end, number).ptr == end && number > last_;
  last_ = number;
  ++rows_;
}

}  // namespace deeppipe
