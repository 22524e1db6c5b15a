// Writes a step's raw gradients as safetensors, under the names that an export gives the weights.
#pragma once

#include <filesystem>
#include <span>

#include "engine/rank_context.h"
#include "engine/weights.h"
#include "train/optimizer/optimizer.h"

namespace deeppipe {

// The file's metadata says this, so that it is not taken for weights.
inline constexpr std::string_view kGradientsMark = "gradients";

// A collective, for when the step's gradients are whole. The coordinator writes the file.
void ExportGradients(RankContext rank, const ModelSpec& spec, const Weights& weights,
                     std::span<const OwnedState> owned, const std::filesystem::path& file);

}  // namespace deeppipe
