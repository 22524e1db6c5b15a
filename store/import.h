// Makes a run of a folder that `export` wrote, or of a Llama model in transformers' format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace deeppipe {

// The run has one checkpoint, of step 0. Returns the names of the tensors that were left out. Bad
// input throws UserError and leaves `run` as it was.
std::vector<std::string> ImportModel(const std::filesystem::path& folder,
                                     const std::filesystem::path& run);

}  // namespace deeppipe
