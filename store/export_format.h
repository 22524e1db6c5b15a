// Describes an exported folder, which means the names and shapes of its tensors, and its
// config.json.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "model/parameters/tensor_table.h"
#include "proto/checkpoint.pb.h"
#include "runtime/io/output_folder.h"
#include "store/safetensors.h"

namespace deeppipe {

inline constexpr const char* kExportedWeights = "model.safetensors";
inline constexpr const char* kExportedConfig = "config.json";
inline constexpr const char* kExportedVocabulary = "spm.model";

struct ExportedTensor {
  NamedShape exported;
  TensorInfo stored;  // Shared embeddings are exported once for each use, so this may repeat.
};
// In the order of the file.
std::vector<ExportedTensor> ListForExport(const ModelSpec& spec);
std::vector<NamedShape> ExportedShapes(const std::vector<ExportedTensor>& tensors);

std::string ConfigJson(const proto::Manifest& manifest);

// The files in a folder that `export` has written.
FileNames FilesOfExport(const std::filesystem::path& folder);

// Gives the model's keys, its vocabulary and its special ids. Throws UserError for whatever it
// would have to guess.
proto::Manifest ReadExportedModel(const std::filesystem::path& folder);

}  // namespace deeppipe
