// Suggests what a misspelt name was meant to be.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace deeppipe {

// The candidate at the least edit distance from `word`.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace deeppipe
