// What `prepare` tells the user about the text of one language pair.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/examples.h"
#include "data/prepare/pair_reader.h"

namespace deeppipe {

// Finds where the two sides' lengths stop following each other, as they do after a lost line.
class AlignmentCheck {
 public:
  void Add(int64_t line, ExampleLengths lengths);
  // The first line of the stretch that looks misaligned, if there is one.
  std::optional<int64_t> SuspectLine() const;

 private:
  struct Window {
    int64_t first_line = 0;
    double count = 0, x = 0, y = 0, xx = 0, yy = 0, xy = 0;
    bool Uncorrelated() const;
  };
  struct Run {
    int64_t first_line = 0;
    int64_t windows = 0;
  };

  Window window_;
  int64_t windows_ = 0;
  Run run_;  // Of uncorrelated windows, up to the last whole one.
  Run longest_;
};

struct SideCounts {
  int64_t pieces = 0;
  int64_t unknown = 0;
  int64_t bytes = 0;
  int longest = 0;
};

struct PairReport {
  Direction direction;
  std::string subset;
  std::string files;
  int64_t kept = 0;
  int64_t empty = 0;
  int64_t placeholders = 0;
  int64_t overlong = 0;
  int64_t marked_lines = 0;  // As LineReader counts them.
  int64_t no_break = 0;      // Kept pairs that have a no-break space.
  int64_t repeats = 0;       // Kept pairs that equal an earlier one.
  bool repeats_are_exact = true;
  std::optional<int64_t> in_training;  // Of a validation set's kept pairs.
  SideCounts source;
  SideCounts target;
  AlignmentCheck alignment;
  TextPair last;  // Kept. It shows swapped sides, and a line that one of them has lost.
};

// A few lines of text, for a report that kept some pairs.
std::string FormatReport(const PairReport& report);
// A line for each sign that the text is not what its owner takes it for.
std::string FormatWarnings(const PairReport& report);

}  // namespace deeppipe
