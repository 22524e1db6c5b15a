// Measures one group of kernels in this process, which is what `verdict --measure` does.
#pragma once

#include <array>
#include <string_view>

namespace deeppipe::verdict {

inline constexpr std::string_view kCeilingsGroup = "ceilings";
inline constexpr std::string_view kAlgorithmsGroup = "algorithms";
inline constexpr std::array<std::string_view, 6> kKernelGroups = {
    "attention", "llama", "norms", "streams", "updates", "products"};

// Prints a line of JSON as each measurement ends. Throws UserError if there is no such group, or no
// GPU.
void Measure(std::string_view group, bool tiny);

}  // namespace deeppipe::verdict
