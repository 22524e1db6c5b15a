// Reads lines of text and prints their translations, which is what `translate` does.
#pragma once

#include <filesystem>
#include <string>

#include "infer/decoding_request.h"

namespace deeppipe {

struct LinesToTranslate {
  std::filesystem::path input;  // Standard input, if it is empty.
  std::string language;
  bool as_list = false;  // Print every translation that is kept, with its line's number and score.
};

// A collective. The coordinator prints.
void TranslateLines(World& world, const DecodingRequest& request, const LinesToTranslate& lines);

}  // namespace deeppipe
