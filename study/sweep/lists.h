// Turns a sweep's lists into its points.
#pragma once

#include <filesystem>

#include "runtime/function_ref.h"
#include "study/sweep/points.h"

namespace deeppipe {

inline constexpr int kMaxPoints = 10'000;

// What a sweep's points start from.
struct SweepBase {
  proto::Config keys;     // As the user wrote them.
  proto::Config settled;  // What `settle` makes of those.
  // Adds what follows from the data, the device and the starting weights.
  FunctionRef<proto::Config(proto::Config)> settle;
};

// Fills in the points and the axis. `folder` is the one that paths start from. Throws UserError.
void ListPoints(const SweepBase& base, const std::filesystem::path& folder, SweepPoints& swept);

}  // namespace deeppipe
