#include "train/report/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "runtime/io/console.h"

namespace deeppipe {
namespace {

std::string FormatDuration(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(seconds + 0.5, 1e12));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

}  // namespace

std::string DescribeValidation(const Validation& valid) {
  std::string text = fmt::format("  valid nll {:.4f}", valid.nll);
  if (valid.nll_baseline) text += fmt::format(" (piece counts {:.4f})", *valid.nll_baseline);
  for (const std::optional<double>& nll : valid.nll_by_data) {
    text += &nll == valid.nll_by_data.data() ? "  by corpus " : ", ";
    text += nll ? fmt::format("{:.4f}", *nll) : "none";
  }
  if (valid.perplexity) text += fmt::format("  perplexity {:.2f}", *valid.perplexity);
  if (valid.bits_per_byte) text += fmt::format("  bits a byte {:.4f}", *valid.bits_per_byte);
  if (valid.source_gain) text += fmt::format("  source gain {:.4f}", *valid.source_gain);
  if (const auto chrf = valid.chrf()) text += fmt::format("  chrF {:.2f}", *chrf);
  if (const auto bleu = valid.bleu()) text += fmt::format("  BLEU {:.2f}", *bleu);
  return text;
}

ProgressLine::ProgressLine() : terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressLine::Update(const StepMetrics& metrics, int64_t total_steps) {
  using std::chrono_literals::operator""ms;
  ++steps_;
  tokens_ += metrics.target_tokens;
  seconds_ += metrics.step_seconds;
  bubbles_ += metrics.bubble;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_print_ && metrics.step < total_steps && !metrics.validation) return;
  next_print_ = now + (terminal_ ? 200ms : 5000ms);

  const auto steps = static_cast<double>(steps_);
  const std::string line = fmt::format(
      "step {}/{}  loss {:.4f}  {:.0f} tokens/s  bubble {:.1f}%  {} left{}", metrics.step,
      total_steps, metrics.loss, static_cast<double>(tokens_) / seconds_, 100 * bubbles_ / steps,
      FormatDuration(static_cast<double>(total_steps - metrics.step) * seconds_ / steps),
      metrics.validation ? DescribeValidation(*metrics.validation) : "");
  PrintToStderr("{}{}{}", terminal_ ? "\r\x1b[K" : "", line, terminal_ ? "" : "\n");
  open_ = terminal_;
  if (metrics.validation) End();
  steps_ = tokens_ = 0;
  seconds_ = bubbles_ = 0;
}

void ProgressLine::End() {
  if (std::exchange(open_, false)) PrintToStderr("\n");
}

}  // namespace deeppipe
