// The exit status by which ctest knows that a test was skipped.
#pragma once

namespace deeppipe {

inline constexpr int kExitSkipped = 77;

}  // namespace deeppipe
