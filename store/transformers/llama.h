// Describes a model as transformers' Llama and its relatives have it, for import and for export.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "model/spec/spec.h"
#include "proto/checkpoint.pb.h"
#include "store/transformers/families.h"

namespace deeppipe::transformers {

// Llama's name for a tensor that we export as `name`.
std::string LlamaName(std::string name);

// The family that computes this model of the Llama block under Pre-LN, or null. An imported model
// keeps its own.
const Family* FamilyFor(const proto::Manifest& manifest);

// The keys of that family's config.json that say what the model computes.
nlohmann::ordered_json LlamaConfig(const proto::Manifest& manifest, const Family& family);

// Whether the folder's config.json is one of transformers'. Throws UserError.
bool IsTransformersFolder(const std::filesystem::path& folder);

// Gives the model's keys and its special ids, and keeps the config and the tokeniser's files.
// Throws UserError, which names an architecture or a setting that we lack.
proto::Manifest ReadLlamaFolder(const std::filesystem::path& folder);

}  // namespace deeppipe::transformers
