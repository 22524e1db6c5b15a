// Translates lines of text, or continues a prompt, and prints the result.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "infer/beam_search.h"
#include "parallel/comm/world.h"

namespace deeppipe {

struct DecodingRequest {
  std::filesystem::path model;
  std::span<const std::string> overrides;
  int average = 1;
  SearchOptions search;
  int max_tokens = 0;  // With the end of sentence. 0 is twice the source's, and 10 more.
};

// Both are collectives, in which the coordinator reads, and prints to standard output.

// Prints one line for each line of `input`, or of standard input if that is empty.
void Translate(World& world, const DecodingRequest& request, const std::filesystem::path& input,
               const std::string& language);

// Prints the prompt and its continuation, as one line.
void Generate(World& world, const DecodingRequest& request, const std::string& text);

}  // namespace deeppipe
