// Prints the line that shows how a training job is going.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "train/report/metrics.h"

namespace deeppipe {

// Its figures, each after two spaces.
std::string DescribeValidation(const Validation& valid);

// On a terminal it rewrites one line. Elsewhere it prints a plain line every few seconds.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine() { End(); }

  void Update(const StepMetrics& metrics, int64_t total_steps);
  // Makes way for another message.
  void End();

 private:
  bool terminal_;
  bool open_ = false;
  std::chrono::steady_clock::time_point next_print_;
  // Since the last print.
  int64_t steps_ = 0;
  int64_t tokens_ = 0;
  double seconds_ = 0;
  double bubbles_ = 0;
};

}  // namespace deeppipe
