// With TEST_GEMM=own, the tests launch none of cuBLASLt's kernels, which a sanitizer may need.
#pragma once

#include <cstdlib>
#include <string_view>

#include "runtime/cuda/cuda.h"

namespace deeppipe {

inline AlgorithmTrial* TrialUnderTest() {
  static AlgorithmTrial none = {.candidate = AlgorithmTrial::kNone};
  const char* gemm = std::getenv("TEST_GEMM");
  return gemm != nullptr && std::string_view(gemm) == "own" ? &none : nullptr;
}

}  // namespace deeppipe
