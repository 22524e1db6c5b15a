// Finds the files that --langs, --train and --valid name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/prepare/pair_reader.h"

namespace deeppipe {

struct SourceOptions {
  std::string langs;  // "de-en,fr-en", or "en".
  std::string train;
  std::string valid;  // Empty if nothing is held out.
  bool both_directions = false;
};

struct PairSource {
  Direction direction;
  PairFiles train;
  std::optional<PairFiles> valid;
};

// One entry for each pair of `langs`. Throws UserError.
std::vector<PairSource> FindSources(const SourceOptions& options);

}  // namespace deeppipe
