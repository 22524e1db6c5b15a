// The parts of the verdict that measure single kernels. Each group has a process of its own.
#pragma once

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

// The GPU's highest rates of arithmetic and of memory traffic, and the cost of a launch.
Finding Ceilings(Jobs& jobs);
// Each hot operation's error, repeatability, time and ratio to the floor that the ceilings set.
Finding Kernels(Jobs& jobs);
// The fastest of cuBLASLt's algorithms for each product, beside the one that training takes.
Finding Algorithms(Jobs& jobs);

}  // namespace deeppipe::verdict
