// Continues a prompt with a language model.
#pragma once

#include <string>

#include "infer/decoding_request.h"

namespace deeppipe {

// A collective. The coordinator prints the prompt as it was typed, and then its continuation.
void Generate(World& world, const DecodingRequest& request, const std::string& text);

}  // namespace deeppipe
