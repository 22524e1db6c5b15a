// Finds the files that a flag's list of files and folders stands for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace deeppipe {

// Knows a file or a folder again under any name, through links of both kinds.
class FileSet {
 public:
  // Returns false if it was there already. Throws UserError if it is missing.
  bool Add(const std::filesystem::path& path) { return ids_.insert(IdOf(path)).second; }
  bool Has(const std::filesystem::path& path) const { return ids_.contains(IdOf(path)); }

 private:
  using Id = std::pair<uint64_t, uint64_t>;
  static Id IdOf(const std::filesystem::path& path);

  std::set<Id> ids_;
};

struct FileList {
  std::vector<std::filesystem::path> files;
  std::vector<std::filesystem::path> left_out;  // The folders' files that are not of the kind.
  std::vector<std::filesystem::path> repeats;   // Links to what the list has under another name.
};

// `names` has commas between them. A folder gives the files that are `wanted`, at any depth and in
// the order of their paths, without hidden ones. Throws UserError for a name that is missing, and
// for a path that comes twice.
FileList ListFiles(const std::string& names, bool (*wanted)(const std::filesystem::path&));

}  // namespace deeppipe
