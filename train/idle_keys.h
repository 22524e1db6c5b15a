// Finds the keys of a training job that the other keys, or the corpus, leave without any effect.
#pragma once

#include <string>
#include <vector>

#include "engine/input.h"

namespace deeppipe {

// For each such key that `keys` sets, a clause that names it and says why.
std::vector<std::string> IdleKeys(const Input& input, const proto::Config& keys,
                                  bool only_plans = false);

// A config file serves many jobs, so it may have such a key, but an argument is meant for this one.
// Throws UserError.
void RefuseIdleArguments(const Input& input, const proto::Config& arguments,
                         bool only_plans = false);

}  // namespace deeppipe
