// The files that come with a model of transformers, which a run keeps so that they leave with it.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "proto/checkpoint.pb.h"

namespace deeppipe {

// Text files by their names.
using Texts = std::map<std::string, std::string>;

// Keeps those of them that the folder has. In both functions, `config_name` is the name that the
// original config.json goes by in the folder. Throws UserError.
void ReadKeptFiles(const std::filesystem::path& folder, const std::string& config_name,
                   proto::Manifest& manifest);
Texts KeptTexts(const proto::Manifest& manifest, const std::string& config_name);

}  // namespace deeppipe
