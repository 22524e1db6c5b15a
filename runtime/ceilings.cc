#include "runtime/ceilings.h"

#include <algorithm>
#include <limits>

namespace deeppipe {

double BestSeconds(Backend& backend, FunctionRef<void()> operation) {
  backend.ReserveMarks(2);
  double best = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 5; ++trial) {
    backend.Mark(0);
    operation();
    backend.Mark(1);
    backend.Synchronize();
    best = std::min(best, backend.SecondsBetween(0, 1));
  }
  return best;
}

// Square products grow until one takes long enough to fill the device.
double MeasureFlops(Backend& backend, DType precision) {
  double best = 0;
  double seconds = 0;
  for (int size = 64; size <= 8192 && seconds < 1e-3; size *= 2) {
    const int64_t bytes = int64_t{size} * size * SizeOf(precision);
    const Buffer memory = backend.Allocate(3 * bytes, "the ceiling's matrices");
    backend.Fill(memory.data(), 0x3C, memory.size());  // About 0.01, in either precision.
    const auto square = [&](int index) {
      return Tensor::Dense(memory.data() + index * bytes, precision, size, size);
    };
    seconds = BestSeconds(
        backend, [&] { backend.Linear({.x = square(0), .weight = square(1), .y = square(2)}); });
    best = std::max(best, 2.0 * size * size * size / seconds);
  }
  return best;
}

double PeakFlops(Backend& backend, DType precision) {
  const double nominal = backend.NominalFlops(precision);
  return nominal > 0 ? nominal : MeasureFlops(backend, precision);
}

}  // namespace deeppipe
