// Refuses a sweep whose fields contradict one another, or would be ignored.
#pragma once

#include "study/sweep/points.h"

namespace deeppipe {

// It needs only the sweep and its cluster. Throws UserError.
void CheckSweep(const SweepPoints& swept);

}  // namespace deeppipe
