// Finds the files that a flag's list of files and folders stands for.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace deeppipe {

struct FileList {
  std::vector<std::filesystem::path> files;
  std::vector<std::filesystem::path> left_out;  // The folders' files that are not of the kind.
};

// `names` has commas between them. A folder gives the files that are `wanted`, at any depth and in
// the order of their paths, without hidden ones. Throws UserError for a name that is missing, and
// for a file that comes twice.
FileList ListFiles(const std::string& names, bool (*wanted)(const std::filesystem::path&));

}  // namespace deeppipe
