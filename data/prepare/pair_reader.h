// Reads aligned text, from two files, one tab-separated file, or one file of one language.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "data/prepare/table.h"
#include "data/text/text.h"

namespace deeppipe {

struct PairFiles {
  std::filesystem::path source;  // Empty if `target` has one language, or both.
  std::filesystem::path target;
  std::optional<Table> table;  // Set if `target` is tab-separated.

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
  struct Options {
    bool keeps_empty;  // Whether an empty side is text too, even in the last pair.
    int64_t max_line_bytes;
  };
  explicit PairReader(const PairFiles& files, Options options = {false, kMaxLineBytes});

  // False at the end. Blank lines that only one file has at its end are not pairs; any other
  // difference in length throws UserError.
  bool Next(TextPair& pair);
  int64_t marked_lines() const {
    return target_.marked_lines() + (source_ ? source_->marked_lines() : 0);
  }

 private:
  bool NextRow(TextPair& pair);
  void CheckEnd(LineReader& longer, int64_t& its_lines);

  std::optional<LineReader> source_;
  LineReader target_;
  std::optional<Table> table_;
  bool keeps_empty_;
  // Up to the last one that is not blank.
  int64_t source_lines_ = 0;
  int64_t target_lines_ = 0;
};

}  // namespace deeppipe
