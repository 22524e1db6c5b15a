// Lists the checks that `deeppipe verdict` makes of a machine's GPUs.
#pragma once

#include <span>
#include <string_view>

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

struct Part {
  std::string_view name;
  int seconds = 0;  // Its share of the eight minutes.
  // All ranks call it. It may throw to fail, but only once it needs the other ranks no more.
  Finding (*run)(Jobs& jobs) = nullptr;
  bool needs_gpu = true;
};

// In the order in which they run.
std::span<const Part> Parts();

}  // namespace deeppipe::verdict
