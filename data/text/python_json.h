// Python's json module writes, and reads, a few things that JSON does not allow.
#pragma once

#include <string>
#include <string_view>

namespace deeppipe {

// The text as strict JSON. NaN becomes null, and an infinity, or a number too large for a double,
// becomes the largest double. Half of a surrogate pair becomes U+FFFD.
std::string AsStrictJson(std::string_view text);

}  // namespace deeppipe
