// Suggests what a misspelt name was meant to be.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace deeppipe {

// "did you mean X? ", where X is the candidate nearest to `word`. It is empty if none is near
// enough to be what was meant.
std::string DidYouMean(std::string_view word, std::span<const std::string> candidates);

}  // namespace deeppipe
