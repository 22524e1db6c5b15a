#include "data/prepare/table.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <functional>
#include <regex>
#include <span>
#include <utility>

#include "data/prepare/cell_survey.h"
#include "data/prepare/language_names.h"
#include "data/text/text.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

// No name of a column is longer, so longer cells need not be compared with one.
constexpr size_t kMostNameBytes = 64;

std::vector<std::string_view> SplitAtTabs(std::string_view row) {
  std::vector<std::string_view> cells;
  for (size_t tab = 0; tab != std::string_view::npos; row.remove_prefix(tab + 1)) {
    tab = row.find('\t');
    cells.push_back(row.substr(0, tab));
  }
  return cells;
}

// In lower case, and without the quotes that a spreadsheet may add.
std::string ColumnName(std::string_view cell) {
  if (cell.size() > kMostNameBytes) return "";
  std::string name = CleanText(cell);
  std::erase(name, '"');
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

std::string AnyName(const std::string& language) { return AnyNameOf(ColumnName(language)); }

// Whether a file's or a folder's name has the pair in that order, as "news.de-en.tsv" does.
bool Names(const std::filesystem::path& name, const Direction& direction) {
  const std::regex pair(fmt::format("(^|[^a-z]){}[-_.2]{}([^a-z]|$)", AnyName(direction.source),
                                    AnyName(direction.target)),
                        std::regex::icase);
  return std::regex_search(name.string(), pair);
}

// A pair such as "fr-en" in a file's name, if it has one of the direction's languages.
std::string PairIn(const std::string& name, const Direction& direction) {
  const std::regex pair(R"((?:^|[._])(([a-z]{2,3})-([a-z]{2,3}))\.)");
  const std::regex ours(AnyName(direction.source) + "|" + AnyName(direction.target));
  std::smatch found;
  if (!std::regex_search(name, found, pair)) return "";
  const std::array names = {found.str(2), found.str(3)};
  const bool known =
      std::ranges::none_of(names, [](auto& each) { return TwoLetterCode(each).empty(); });
  const bool shared =
      std::ranges::any_of(names, [&](auto& each) { return std::regex_match(each, ours); });
  return known && shared ? found.str(1) : "";
}

// The column that is headed by the language: as --langs writes it, or else as "German", "deu" or
// "translation.de", if only one is. It is the number of columns if there is none.
size_t ColumnOf(const std::vector<std::string>& names, const std::string& language) {
  const auto exact = std::ranges::find(names, ColumnName(language));
  if (exact != names.end()) return exact - names.begin();
  const std::regex label("((translation|text|sentence)[._])?" + AnyName(language));
  const auto heads = [&](const std::string& name) { return std::regex_match(name, label); };
  if (std::ranges::count_if(names, heads) != 1) return names.size();
  return std::ranges::find_if(names, heads) - names.begin();
}

// Whether a cell could head the column of a language, as "en_GB", "raw en" and "source" could.
bool MayName(const std::string& name, const std::string& language) {
  const std::regex label(
      fmt::format("{0}[\\w-]*|{1}([_.-]\\w+)?|\\w+([_.]{1}| "
                  "{0})|(source|src|target|tgt|trg|input|output|original|translation|"
                  "sentence|text)([_ ]?(\\d|text|sentence))?",
                  ColumnName(language), AnyName(language)));
  return std::regex_match(name, label);
}

}  // namespace

Table::Table(std::filesystem::path file, Direction direction, bool target_first)
    : file_(std::move(file)), direction_(std::move(direction)) {
  FindColumns(target_first);
  SurveyCells();
}

// A header comes before the first whole pair.
void Table::FindColumns(bool target_first) {
  LineReader reader(file_, {.is_table = true});
  for (std::string row; reader.Next(row);) {
    const Row cells = SplitAtTabs(row);
    if (TakeAsHeader(cells)) {
      header_line_ = reader.lines();
      return;
    }
    if (std::ranges::count_if(cells, std::not_fn(IsBlank)) < 2) continue;
    RefuseUnclearHeader(cells, reader.lines());
    break;
  }
  if (Names(file_.filename(), direction_)) return;
  if (target_first || Names(file_.filename(), direction_.Reversed())) {
    std::swap(source_column_, target_column_);
  } else if (const std::string pair = PairIn(file_.filename(), direction_); !pair.empty()) {
    throw UserError(
        "{} has no header, and its name says {} where --langs says {}; correct --langs, or add a "
        "header row that names the columns {} and {}",
        file_.string(), pair, direction_.Name(), direction_.source, direction_.target);
  } else if (const auto folder = absolute(file_).lexically_normal().parent_path().filename();
             Names(folder, direction_.Reversed()) && !Names(folder, direction_)) {
    throw UserError(
        "{} has no header, and its folder's name has the languages in another order than --langs; "
        "add a header row that names the columns {} and {}",
        file_.string(), direction_.source, direction_.target);
  }
}

bool Table::TakeAsHeader(Row cells) {
  while (!cells.empty() && IsBlank(cells.back())) cells.pop_back();
  std::vector<std::string> names(cells.size());
  std::ranges::transform(cells, names.begin(), ColumnName);
  const size_t source = ColumnOf(names, direction_.source);
  const size_t target = ColumnOf(names, direction_.target);
  if (std::max(source, target) == names.size() || source == target) return false;
  source_column_ = source;
  target_column_ = target;
  columns_ = names.size();
  header_ = std::move(names);
  quoted_ = cells[source].find('"') != std::string_view::npos;
  return true;
}

void Table::RefuseUnclearHeader(const Row& cells, int64_t line) const {
  const std::array names = {ColumnName(cells[0]), ColumnName(cells[1])};
  const auto is_word = [](const std::string& name) {
    return !name.empty() && name.find_first_of(".,!?") == std::string::npos &&
           std::ranges::count(name, ' ') < 2;
  };
  const auto may_name = [&](const std::string& name) {
    return MayName(name, direction_.source) || MayName(name, direction_.target);
  };
  if (!std::ranges::all_of(names, is_word) || std::ranges::none_of(names, may_name)) return;
  throw UserError(
      "{0}:{1}: \"{2}\" and \"{3}\" may be a header, but they do not say which column is which. If "
      "so, name the columns {4} and {5}; if they are text, add such a header row above them",
      file_.string(), line, CleanText(cells[0]), CleanText(cells[1]), direction_.source,
      direction_.target);
}

bool Table::HoldsText(const Row& cells, int64_t line) const {
  if (line <= header_line_ || std::ranges::all_of(cells, IsBlank)) return false;
  if (cells.size() < columns_ ||
      !std::ranges::all_of(std::span(cells).subspan(columns_), IsBlank)) {
    throw UserError(
        "{0}:{1}: the line has {2} column(s), not {3}. Put one tab between {4} and {5}, and no tab "
        "or line break inside a sentence, even in quotes; for more columns, name these two {4} and "
        "{5} in a header row",
        file_.string(), line, cells.size(), columns_, direction_.source, direction_.target);
  }
  // Files that were joined end to end repeat their header.
  if (std::ranges::equal(std::span(cells).first(columns_), header_, {}, ColumnName)) return false;
  const auto is_language = [&](size_t column) {
    const std::string name = ColumnName(cells[column]);
    return !name.empty() &&
           (name == ColumnName(direction_.source) || name == ColumnName(direction_.target));
  };
  if (!is_language(source_column_) || !is_language(target_column_)) return true;
  throw UserError(
      "{}:{}: columns {} and {} hold the languages' names, and not sentences; take out the two "
      "columns of sentences, as in: cut -f3,4",
      file_.string(), line, source_column_ + 1, target_column_ + 1);
}

void Table::SurveyCells() {
  QuotingSurvey quoting;
  std::array<RepeatSurvey, 2> repeats;
  std::array<NumberingSurvey, 2> numberings;
  const std::array columns = {source_column_, target_column_};
  LineReader reader(file_, {.is_table = true});
  for (std::string row; reader.Next(row);) {
    const Row cells = SplitAtTabs(row);
    if (!HoldsText(cells, reader.lines())) continue;
    for (const size_t side : {0, 1}) {
      const std::string_view cell = Trimmed(cells[columns[side]]);
      if (IsPlaceholder(Unquoted(cell), Trimmed(cells[columns[1 - side]]), /*in_table=*/true))
        continue;
      quoting.Add(cell);
      repeats[side].Add(cell);
      numberings[side].Add(cell);
    }
  }
  quoted_ = quoted_ || quoting.Quoted();
  for (const size_t side : {0, 1}) {
    if (header_line_ == 0 && numberings[side].NumbersRows()) {
      throw UserError(
          "{}: column {} numbers the rows, and holds no sentences. If it really is text, add a "
          "header row that names the columns {} and {}",
          file_.string(), columns[side] + 1, direction_.source, direction_.target);
    }
    const std::optional<std::string> label = repeats[side].Label();
    if (!label) continue;
    const std::string cure =
        header_line_ > 0 ? "check that the header names the right column"
                         : fmt::format("name the columns of sentences {} and {} in a header row",
                                       direction_.source, direction_.target);
    throw UserError(
        "{}: \"{:.40}\" fills much of column {}. If it stands for a missing sentence, remove those "
        "rows. If the column holds labels, {}. If it really is text, give the two sides as two "
        "files",
        file_.string(), *label, columns[side] + 1, cure);
  }
}

Table::Cells Table::Read(std::string_view row, int64_t line) const {
  const Row cells = SplitAtTabs(row);
  if (!HoldsText(cells, line)) return {};
  const auto text = [&](size_t column) {
    return quoted_ ? Unquoted(Trimmed(cells[column])) : std::string(cells[column]);
  };
  return {text(source_column_), text(target_column_)};
}

}  // namespace deeppipe
