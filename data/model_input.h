// Reads the texts, or the token ids, that a language model is to score or continue.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace deeppipe {

// Both throw UserError, which names the line at fault.

// Only a record with a prompt and a completion has both.
struct InputText {
  std::string prompt;
  std::string text;
};
// The texts of a .jsonl file, or the lines of any other. They are not cleaned.
std::vector<InputText> ReadTexts(const std::filesystem::path& path);

// Each line has ids below `vocab_size`, with spaces between them. It may have none.
std::vector<std::vector<int32_t>> ReadIdLines(const std::filesystem::path& path, int vocab_size);

}  // namespace deeppipe
