#include "data/prepare/pair_report.h"

#include <fmt/format.h>

#include <cmath>

namespace deeppipe {
namespace {

// Translations' lengths correlate at 0.7 or more; over a window, unrelated ones stay under 0.25.
constexpr double kAlignedCorrelation = 0.35;
constexpr int kWindowPairs = 200;
constexpr int kFewestJudgedPairs = 50;
constexpr int kSuspectWindows = 3;
// Lengths that vary less than this, as in a sorted corpus, say nothing.
constexpr double kLeastVariance = 4;

std::string FormatSide(const std::string& language, const SideCounts& side, int64_t kept) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  return fmt::format("  {}: {:.1f} pieces a line, at most {}; {:.2f}% unknown, {:.2f}% bytes\n",
                     language, ratio(side.pieces, kept), side.longest,
                     100 * ratio(side.unknown, side.pieces), 100 * ratio(side.bytes, side.pieces));
}

}  // namespace

bool AlignmentCheck::Window::Uncorrelated() const {
  if (count < kFewestJudgedPairs) return false;
  const double x_variance = (xx - x * x / count) / count;
  const double y_variance = (yy - y * y / count) / count;
  return x_variance >= kLeastVariance && y_variance >= kLeastVariance &&
         (xy - x * y / count) / count < kAlignedCorrelation * std::sqrt(x_variance * y_variance);
}

void AlignmentCheck::Add(int64_t line, ExampleLengths lengths) {
  if (window_.count == 0) window_.first_line = line;
  const double x = lengths.source;
  const double y = lengths.target;
  window_.count += 1;
  window_.x += x;
  window_.y += y;
  window_.xx += x * x;
  window_.yy += y * y;
  window_.xy += x * y;
  if (window_.count < kWindowPairs) return;
  if (run_.windows == 0) run_.first_line = window_.first_line;
  run_.windows = window_.Uncorrelated() ? run_.windows + 1 : 0;
  if (run_.windows > longest_.windows) longest_ = run_;
  ++windows_;
  window_ = {};
}

std::optional<int64_t> AlignmentCheck::SuspectLine() const {
  if (longest_.windows >= kSuspectWindows) return longest_.first_line;
  // A lost line spoils everything after it, so a run that lasts to the end counts however short.
  if (run_.windows > 0) return run_.first_line;
  if (windows_ == 0 && window_.Uncorrelated()) return window_.first_line;
  return std::nullopt;
}

std::string FormatReport(const PairReport& report) {
  const Direction& direction = report.direction;
  std::string text = fmt::format(
      "{} {}: kept {} {}; dropped {} empty and {} too long\n", direction.Name(), report.subset,
      report.kept, direction.parallel() ? "pairs" : "lines", report.empty, report.overlong);
  if (report.placeholders > 0) {
    text +=
        fmt::format("  dropped {} more, with a placeholder such as NULL in place of a sentence\n",
                    report.placeholders);
  }
  text += fmt::format("  {}{} repeat an earlier one", report.repeats_are_exact ? "" : "about ",
                      report.repeats);
  if (report.in_training) text += fmt::format(", and {} are in training too", *report.in_training);
  text += '\n';
  if (direction.parallel()) text += FormatSide(direction.source, report.source, report.kept);
  text += FormatSide(direction.target, report.target, report.kept);
  if (!direction.parallel()) return text;
  return text + fmt::format("  line {}, {}: {:.80}\n  line {}, {}: {:.80}\n", report.last.line,
                            direction.source, report.last.source, report.last.line,
                            direction.target, report.last.target);
}

std::string FormatWarnings(const PairReport& report) {
  std::string text;
  if (const std::optional<int64_t> line = report.alignment.SuspectLine()) {
    text += fmt::format(
        "warning: the sides may be misaligned: their lengths are unrelated from about line {} "
        "of {}\n",
        *line, report.files);
  }
  if (report.in_training.value_or(0) * 100 > report.kept) {
    text += fmt::format(
        "warning: training has {} of the {} pairs of {}, so validation will flatter the model\n",
        report.in_training.value_or(0), report.kept, report.files);
  }
  if (report.marked_lines > 0) {
    text += fmt::format("note: removed byte-order marks from {} line(s) inside {}\n",
                        report.marked_lines, report.files);
  }
  if (report.no_break > 0) {
    text += fmt::format(
        "note: {} line(s) of {} have a no-break space (U+00A0), which stays in the text and does "
        "not split words\n",
        report.no_break, report.files);
  }
  return text;
}

}  // namespace deeppipe
