// Reads aligned text, from two files, one tab-separated file, or one file of one language.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "data/text.h"

namespace deeppipe {

struct Direction {
  std::string source;  // Empty in a one-language corpus.
  std::string target;

  bool parallel() const { return !source.empty(); }
  std::string Name() const { return parallel() ? source + "-" + target : target; }
  Direction Reversed() const { return {.source = target, .target = source}; }
  bool operator==(const Direction&) const = default;
};

struct PairFiles {
  std::filesystem::path source;  // Empty if `target` has one language, or both.
  std::filesystem::path target;
  // Set if `target` is tab-separated. A header row that names the two languages picks the columns.
  struct Table {
    Direction direction;
    bool target_first = false;
  };
  std::optional<Table> table;

  // The file or files, for messages.
  std::string Name() const;
};

// Not yet cleaned.
struct TextPair {
  std::string source;
  std::string target;
  int64_t line = 0;
};

class PairReader {
 public:
  // With `keeps_empty`, an empty side is text too, even in the last pair.
  explicit PairReader(const PairFiles& files, bool keeps_empty = false);

  // False at the end. Blank lines that only one file has at its end are not pairs; any other
  // difference in length throws UserError.
  bool Next(TextPair& pair);

 private:
  struct Columns {
    size_t source = 0;
    size_t target = 1;
    size_t count = 2;
  };

  bool NextRow(TextPair& pair);
  // A header comes before the first whole pair.
  bool TakeAsHeader(std::span<const std::string_view> cells);
  void CheckEnd(LineReader& longer, int64_t& its_lines);

  std::optional<LineReader> source_;
  LineReader target_;
  std::optional<PairFiles::Table> table_;
  bool keeps_empty_;
  // Up to the last one that is not blank.
  int64_t source_lines_ = 0;
  int64_t target_lines_ = 0;
  Columns columns_;
  bool past_header_ = false;
  bool quotes_cells_ = false;  // As the header shows.
};

}  // namespace deeppipe
