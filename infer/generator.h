// Continues prompts with a language model.
#pragma once

#include <filesystem>
#include <string>

#include "infer/decoding_request.h"

namespace deeppipe {

struct GenerationInput {
  std::string prompt;
  std::filesystem::path file;  // If it is given, its prompts take the place of that one.
  bool has_ids = false;        // Whether the file has token ids, and so does the output.
  bool as_json = false;        // Whether to print a line of JSON for each prompt.
};

// A collective. The coordinator prints each prompt as it was given, and then its continuation.
void Generate(World& world, const DecodingRequest& request, const GenerationInput& input);

}  // namespace deeppipe
