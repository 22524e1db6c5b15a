// Measures the highest rates of arithmetic and of memory traffic that a back end can reach.
#pragma once

#include "runtime/backend.h"

namespace deeppipe {

// The shortest of a few runs. It uses marks 0 and 1.
double BestSeconds(Backend& backend, FunctionRef<void()> operation);

// A second, on a large product.
double MeasureFlops(Backend& backend, DType precision);
// What MFU is a share of: the nominal peak if it is known, and otherwise the measured one.
double PeakFlops(Backend& backend, DType precision);

}  // namespace deeppipe
