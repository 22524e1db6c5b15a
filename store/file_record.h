// The checksums by which a command knows which of its earlier files nobody has changed.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "runtime/io/output_folder.h"

namespace deeppipe {

// Writes `json` to the file `name` in the draft. It gains the key "crc32", with the checksum of
// each of the draft's files. The checksum of the file itself is that of its JSON without that
// entry.
void WriteRecord(const OutputFolder& out, const std::string& name, nlohmann::ordered_json json);

// The files that the record `name` lists. A missing or damaged record lists none.
FileNames RecordedFiles(const std::filesystem::path& folder, const std::string& name);

// Those of them that are still as it says.
FileNames UnchangedFiles(const std::filesystem::path& folder, const std::string& name);

}  // namespace deeppipe
