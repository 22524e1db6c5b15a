// Turns a sweep's lists into its points.
#pragma once

#include <filesystem>

#include "study/sweep/points.h"

namespace deeppipe {

inline constexpr int kMaxPoints = 10'000;

// Fills in the points and the axis. `folder` is the one that paths start from. Throws UserError.
void ListPoints(const proto::Config& base, const std::filesystem::path& folder, SweepPoints& swept);

}  // namespace deeppipe
