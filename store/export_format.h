// Describes an exported folder, which means the names and shapes of its tensors, and its
// config.json.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "model/parameters/tensor_table.h"
#include "proto/checkpoint.pb.h"
#include "store/safetensors.h"

namespace deeppipe {

inline constexpr const char* kExportedWeights = "model.safetensors";
inline constexpr const char* kExportedConfig = "config.json";
inline constexpr const char* kExportedVocabulary = "spm.model";
// The config.json of a model that was imported from transformers.
inline constexpr const char* kOriginalConfig = "transformers_config.json";

struct ExportedTensor {
  NamedShape exported;
  TensorInfo stored;  // Shared embeddings are exported once for each use, so this may repeat.
};
// In the order of the file.
std::vector<ExportedTensor> ListForExport(const ModelSpec& spec);
std::vector<NamedShape> ExportedShapes(const std::vector<ExportedTensor>& tensors);

nlohmann::ordered_json ConfigJson(const proto::Manifest& manifest);

// Gives the model's keys, its vocabulary and its special ids. Throws UserError for whatever it
// would have to guess.
proto::Manifest ReadExportedModel(const std::filesystem::path& folder);

}  // namespace deeppipe
