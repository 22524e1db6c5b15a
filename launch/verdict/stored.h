// The parts of the verdict that use a stored model on both a CPU and a GPU.
#pragma once

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

// A Llama with grouped heads continues short and long prompts as it does on the CPU.
Finding Generation(Jobs& jobs);
// A run that goes from the CPU to a GPU and back agrees with one that stays on the CPU.
Finding Moving(Jobs& jobs);

}  // namespace deeppipe::verdict
