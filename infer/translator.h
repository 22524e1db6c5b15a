// Translates lines of text.
#pragma once

#include <filesystem>
#include <string>

#include "infer/decoding_request.h"

namespace deeppipe {

// A collective. The coordinator prints one line for each line of `input`, or of standard input if
// that is empty.
void Translate(World& world, const DecodingRequest& request, const std::filesystem::path& input,
               const std::string& language);

}  // namespace deeppipe
