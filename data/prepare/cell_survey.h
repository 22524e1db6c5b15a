// Looks at all the cells of a table, for what no single cell can show.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace deeppipe {

// Without a byte-order mark, spaces or a CR at its ends.
std::string_view Trimmed(std::string_view cell);

// Undoes a spreadsheet's quoting: the quotes around a cell, and the doubling of those inside it.
std::string Unquoted(std::string_view cell);

// Whether a database or a library has written the cell for a missing value. A word such as "None"
// counts only if `other`, the text that it would translate, has several words. Outside a table,
// where placeholders are rare, it must have more.
bool IsPlaceholder(std::string_view cell, std::string_view other, bool in_table);

// Tells quotes that a program has put around cells from those that belong to the text.
class QuotingSurvey {
 public:
  void Add(std::string_view cell);
  bool Quoted() const;

 private:
  int64_t plain_ = 0;
  int64_t plain_with_comma_ = 0;
  int64_t quoted_ = 0;
  int64_t quoted_with_comma_ = 0;
  bool doubles_a_quote_ = false;
  bool has_bare_quote_ = false;  // No program that quotes would leave one.
};

// Finds a cell that fills much of a column, in constant memory, by Misra and Gries's method.
class RepeatSurvey {
 public:
  void Add(std::string_view cell);
  // A single word that fills about a quarter of the rows, or any cell that fills nearly all.
  std::optional<std::string> Label() const;

 private:
  int64_t rows_ = 0;
  std::map<std::string, int64_t, std::less<>> counts_;  // None is above the true count.
};

// Finds a column of whole numbers that only ever rise.
class NumberingSurvey {
 public:
  void Add(std::string_view cell);
  bool NumbersRows() const { return rises_ && rows_ >= 5; }

 private:
  int64_t rows_ = 0;
  int64_t last_ = -1;
  bool rises_ = true;
};

}  // namespace deeppipe
