#include "data/prepare/pair_reader.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "runtime/error.h"

namespace deeppipe {
namespace {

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
  std::string name = CleanText(cell);
  std::erase(name, '"');
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

// Undoes a spreadsheet's quoting: the quotes around a cell, and the doubling of those inside it.
std::string Unquoted(std::string_view cell) {
  std::string text = CleanText(cell);
  if (text.size() < 2 || !text.starts_with('"') || !text.ends_with('"')) return text;
  text = text.substr(1, text.size() - 2);
  for (size_t at = 0; (at = text.find("\"\"", at)) != std::string::npos;) text.erase(at++, 1);
  return text;
}

}  // namespace

std::string PairFiles::Name() const {
  return source.empty() ? target.string() : source.string() + " and " + target.string();
}

PairReader::PairReader(const PairFiles& files, bool keeps_empty)
    : source_(files.source.empty() ? std::nullopt : std::optional<LineReader>(files.source)),
      target_(files.target, files.table.has_value()),
      table_(files.table),
      keeps_empty_(keeps_empty) {
  if (table_ && table_->target_first) std::swap(columns_.source, columns_.target);
}

bool PairReader::Next(TextPair& pair) {
  if (table_) return NextRow(pair);
  const bool has_source = source_ && source_->Next(pair.source);
  const bool has_target = target_.Next(pair.target);
  pair.line = target_.lines();
  if (!source_) return has_target;
  if (has_source && !IsBlank(pair.source)) source_lines_ = source_->lines();
  if (has_target && !IsBlank(pair.target)) target_lines_ = target_.lines();
  if (has_source == has_target) return has_target;
  CheckEnd(has_source ? *source_ : target_, has_source ? source_lines_ : target_lines_);
  return false;
}

bool PairReader::NextRow(TextPair& pair) {
  std::vector<std::string_view> cells;
  std::string row;
  do {
    if (!target_.Next(row)) return false;
    cells = SplitAtTabs(row);
  } while (TakeAsHeader(cells));
  pair.line = target_.lines();
  const bool too_few = cells.size() < columns_.count;
  const auto extra = std::span(cells).subspan(std::min(cells.size(), columns_.count));
  if (too_few ? !IsBlank(row) : !std::ranges::all_of(extra, IsBlank)) {
    throw UserError(
        "{0}:{1}: the line has {2} column(s), not {3}. Put one tab between {4} and {5}, and no tab "
        "or line break inside a sentence, even in quotes; for more columns, name these two {4} and "
        "{5} in a header row",
        target_.path().string(), pair.line, cells.size(), columns_.count, table_->direction.source,
        table_->direction.target);
  }
  pair.source = too_few ? "" : cells[columns_.source];
  pair.target = too_few ? "" : cells[columns_.target];
  if (quotes_cells_) {
    pair.source = Unquoted(pair.source);
    pair.target = Unquoted(pair.target);
  }
  past_header_ = past_header_ || !(IsBlank(pair.source) || IsBlank(pair.target));
  return true;
}

bool PairReader::TakeAsHeader(std::span<const std::string_view> cells) {
  if (past_header_) return false;
  const auto column_of = [&cells](std::string_view name) -> size_t {
    return std::ranges::find(cells, ColumnName(name), ColumnName) - cells.begin();
  };
  const Direction& direction = table_->direction;
  while (!cells.empty() && IsBlank(cells.back())) cells = cells.first(cells.size() - 1);
  const Columns named = {column_of(direction.source), column_of(direction.target), cells.size()};
  past_header_ = std::max(named.source, named.target) < cells.size();
  if (!past_header_) return false;
  columns_ = named;
  quotes_cells_ = cells[named.source].find('"') != std::string_view::npos;
  return true;
}

void PairReader::CheckEnd(LineReader& longer, int64_t& its_lines) {
  for (std::string line; longer.Next(line);) {
    if (!IsBlank(line)) its_lines = longer.lines();
  }
  if (source_lines_ == target_lines_) return;
  const int64_t pairs = std::min(source_->lines(), target_.lines());
  if (keeps_empty_ && its_lines <= pairs) return;
  throw UserError("{} has {} lines but {} has {}; line N of one must translate line N of the other",
                  source_->path().string(), source_lines_, target_.path().string(), target_lines_);
}

}  // namespace deeppipe
