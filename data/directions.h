// Two views of a corpus that has several pairs of languages. One shows a single direction, and the
// other resamples all of them so that small ones come up more often.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/examples.h"

namespace deeppipe {

// The examples of one direction, such as "de-en".
struct StoredDirection {
  struct Run {
    int64_t first = 0;
    int64_t count = 0;
  };
  std::string name;
  std::vector<Run> runs;
  int part = 0;  // In a mixture, the corpus that it belongs to.
};

// Both views refer to their arguments.
std::unique_ptr<Examples> OneDirection(const Examples& examples, const StoredDirection& direction);

// The largest direction appears once, and one that is r times smaller r^(1 - 1 / temperature)
// times. A fraction of a pass is spread evenly over the direction.
std::unique_ptr<Examples> AtTemperature(const Examples& examples,
                                        std::span<const StoredDirection> directions,
                                        double temperature);

}  // namespace deeppipe
