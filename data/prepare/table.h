// Finds out how a tab-separated file holds its pairs, and reads them from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

struct Direction {
  std::string source;  // Empty in a one-language corpus.
  std::string target;

  bool parallel() const { return !source.empty(); }
  std::string Name() const { return parallel() ? source + "-" + target : target; }
  Direction Reversed() const { return {.source = target, .target = source}; }
  bool operator==(const Direction&) const = default;
};

class Table {
 public:
  // Reads the whole file. Without a header, the order of its two columns is that in its name, or
  // else as `target_first` says. Throws UserError if the file could be misread.
  Table(std::filesystem::path file, Direction direction, bool target_first);

  // 0 if there is no header.
  int64_t header_line() const { return header_line_; }
  size_t source_column() const { return source_column_; }
  size_t target_column() const { return target_column_; }

  // The two sentences of a row, which are empty if it is blank or a header. `line` counts from 1.
  struct Cells {
    std::string source;
    std::string target;
  };
  Cells Read(std::string_view row, int64_t line) const;

 private:
  using Row = std::vector<std::string_view>;

  void FindColumns(bool target_first);
  bool TakeAsHeader(Row cells);
  void RefuseUnclearHeader(const Row& cells, int64_t line) const;
  // Whether the row has sentences. Throws UserError if it does not suit the columns.
  bool HoldsText(const Row& cells, int64_t line) const;
  void SurveyCells();

  std::filesystem::path file_;
  Direction direction_;
  size_t source_column_ = 0;
  size_t target_column_ = 1;
  size_t columns_ = 2;
  int64_t header_line_ = 0;
  std::vector<std::string> header_;  // Its cells' names.
  bool quoted_ = false;              // As a spreadsheet or a CSV library quotes.
};

}  // namespace deeppipe
