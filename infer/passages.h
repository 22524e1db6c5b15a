// Cuts a line that is too long for a translator into passages that it can take one at a time.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/function_ref.h"

namespace deeppipe {

// The sentences of a clean line, in order. One that does not fit is cut further, between words if
// it has any. A single character stays, whether it fits or not.
std::vector<std::string_view> Passages(std::string_view line,
                                       FunctionRef<bool(std::string_view)> fits);

}  // namespace deeppipe
