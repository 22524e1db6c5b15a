// Lists the checks that `deeppipe verdict` makes of a machine's GPUs.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

enum class Kind : uint8_t {
  kSetUp,  // It needs no GPU.
  kCheck,
  kTuning,  // It runs only on request, and on the coordinator's GPU alone.
};

struct Part {
  std::string_view name;
  int seconds = 0;  // After these it is stopped.
  // All ranks call it. It may throw to fail, but only once it needs the other ranks no more.
  Finding (*run)(Jobs& jobs) = nullptr;
  Kind kind = Kind::kCheck;
};

// In the order in which they run.
std::span<const Part> Parts();

// A machine that has not used cuBLASLt and NCCL yet may take most of a minute to read them.
void WarmLibraries(Jobs& jobs);

}  // namespace deeppipe::verdict
