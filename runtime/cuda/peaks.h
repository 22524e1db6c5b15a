// The peak rates of arithmetic that NVIDIA gives for its GPUs. This file needs no CUDA header.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "runtime/tensor.h"

namespace deeppipe::cuda {

// In operations a second, or 0 for an unknown GPU or a slice of one. The rate in bf16 is that of
// the tensor cores, without sparsity and with sums in fp32. The rate in fp32 is without them.
inline double NominalFlops(std::string name, DType precision) {
  struct Peak {
    std::string_view words;
    double bf16_teraflops;
    double fp32_teraflops;
  };
  // The first whose words are in the name counts.
  constexpr Peak kPeaks[] = {{"MIG", 0, 0},        {"H100 PCIe", 756, 51}, {"H100 NVL", 835, 60},
                             {"H100", 989, 67},    {"H200 NVL", 835, 60},  {"H200", 989, 67},
                             {"GH200", 989, 67},   {"B200", 2250, 75},     {"A100", 312, 19.5},
                             {"A40", 149.7, 37.4}, {"A30", 165, 10.3},     {"A10", 125, 31.2},
                             {"L40S", 362, 91.6},  {"L4", 121, 30.3}};
  std::ranges::replace(name, '-', ' ');
  name = fmt::format(" {} ", name);
  for (const auto& [words, bf16, fp32] : kPeaks) {
    if (name.find(fmt::format(" {} ", words)) == std::string::npos) continue;
    return 1e12 * (precision == DType::kBf16 ? bf16 : fp32);
  }
  return 0;
}

}  // namespace deeppipe::cuda
