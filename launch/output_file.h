// Checks that a command will be able to write a file, before it does the work that fills the file.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace deeppipe {

// Throws UserError if `path`, the value of `flag`, cannot be written or is one of the command's
// `inputs`. A file that is already there must be empty, or have near its start the `mark` by which
// this kind of output is known. An empty path passes.
void CheckOutputFile(const std::filesystem::path& path, std::string_view flag,
                     std::string_view mark,
                     std::initializer_list<std::filesystem::path> inputs = {});

}  // namespace deeppipe
