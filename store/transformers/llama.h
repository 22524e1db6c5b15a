// Describes a model as transformers' Llama has it, for import and for export.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "model/spec/spec.h"
#include "proto/checkpoint.pb.h"

namespace deeppipe::transformers {

// Llama's name for a tensor that we export as `name`.
std::string LlamaName(std::string name);

// The keys of config.json that give the model's shape. With QK-norm they are those of Qwen3.
nlohmann::ordered_json LlamaConfig(const proto::ModelConfig& model);

// Whether the folder's config.json is one of transformers'. Throws UserError.
bool IsTransformersFolder(const std::filesystem::path& folder);

// Gives the model's keys and its special ids, and keeps the config and the tokeniser's files.
// Throws UserError, which names an architecture or a setting that we lack.
proto::Manifest ReadLlamaFolder(const std::filesystem::path& folder);

}  // namespace deeppipe::transformers
