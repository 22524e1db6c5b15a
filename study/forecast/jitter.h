// Adds to a forecast the time that ranks lose by drifting in speed from one step to the next.
#pragma once

#include "study/forecast/forecast.h"

namespace deeppipe {

// `jitter` is the share by which the slowest rank is slower than the mean, as the profiler found
// it.
void AddJitter(double jitter, Forecast& forecast);

}  // namespace deeppipe
