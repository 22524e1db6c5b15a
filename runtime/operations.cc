#include "runtime/operations.h"

#include <algorithm>
#include <cmath>

namespace deeppipe {

Dropout Dropout::WithRate(double rate, const BatchHeader* batch, uint32_t site) {
  constexpr double kLevels = 65536;
  const double threshold = std::min(std::round(rate * kLevels), kLevels - 1);
  return {.batch = batch,
          .site = site,
          .threshold = static_cast<uint32_t>(threshold),
          .scale = static_cast<float>(kLevels / (kLevels - threshold))};
}

void IndexWindows(std::span<const RowSpan> spans, int rows, int32_t* windows) {
  int32_t ended = 0;
  for (int row = 0; row < rows; row += kWindowRows) {
    while (ended < std::ssize(spans) && spans[ended].first + spans[ended].length <= row) ++ended;
    *windows++ = ended;
  }
}

}  // namespace deeppipe
