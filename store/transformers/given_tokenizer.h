// Gives a model that was trained on token files the tokeniser that made them.
#pragma once

#include <filesystem>

#include "proto/checkpoint.pb.h"
#include "store/kept_files.h"

namespace deeppipe::transformers {

// Puts the folder's tokeniser among an export's files, in place of any that was imported. Throws
// UserError if it cannot be the model's.
void AddGivenTokenizer(const std::filesystem::path& folder, const proto::Manifest& manifest,
                       Texts& texts);

}  // namespace deeppipe::transformers
