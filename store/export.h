// Writes a stored model as a folder that other programs can read.
#pragma once

#include <filesystem>

#include "model/parameters/tensor_table.h"
#include "proto/checkpoint.pb.h"

namespace deeppipe {

// Writes model.safetensors, config.json and spm.model, holding one tensor at a time.
void ExportModel(const proto::Manifest& manifest, TensorSource read,
                 const std::filesystem::path& folder);

}  // namespace deeppipe
