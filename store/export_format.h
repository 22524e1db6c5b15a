// Describes an exported folder, which means the names and shapes of its tensors, and its
// config.json.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "model/parameters/tensor_table.h"
#include "proto/checkpoint.pb.h"
#include "store/safetensors.h"

namespace deeppipe {

struct ExportedTensor {
  NamedShape exported;
  TensorInfo stored;  // Shared embeddings are exported once for each use, so this may repeat.
};
// In the order of the file.
std::vector<ExportedTensor> ListForExport(const ModelSpec& spec);
std::vector<NamedShape> ExportedShapes(const std::vector<ExportedTensor>& tensors);

std::string ConfigJson(const proto::Manifest& manifest);

// Gives the model's keys and the corpus's ids. Throws UserError.
proto::Manifest ReadConfigJson(const std::filesystem::path& path);

}  // namespace deeppipe
