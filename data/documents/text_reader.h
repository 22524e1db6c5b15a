// Reads the documents of a .txt or a .jsonl file, and keeps their text as it is.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "data/text/byte_reader.h"
#include "runtime/function_ref.h"

namespace deeppipe {

// In a .txt file, a line with this alone ends a document.
inline constexpr std::string_view kEndOfText = "<|endoftext|>";

bool IsJsonLines(const std::filesystem::path& path);
bool IsTextFile(const std::filesystem::path& path);

// A long document comes in several parts, which are cut after a line where that can be done. An
// empty one is a single part.
struct DocumentPart {
  std::string_view text;
  bool first = true;
  bool last = true;
  bool is_prompt =
      false;  // A record's prompt has no loss. Its completion is in the parts after it.
};

// Throws UserError, which names the line at fault.
void ReadDocuments(const std::filesystem::path& path, FunctionRef<void(const DocumentPart&)> take);

}  // namespace deeppipe
