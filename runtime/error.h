// The one error type for a user's mistake.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace deeppipe {

inline constexpr int kExitBadInput = 2;

// Bad input. The message names the cause and the fix, and the program exits with status 2.
// Any other exception is a failure of the run, and exits with 1.
class UserError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit UserError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

}  // namespace deeppipe
