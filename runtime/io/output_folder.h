// The one way in which a command writes its folder. It holds the folder's lock, replaces its files
// all at once, and touches no file that it did not make.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "runtime/io/folder_lock.h"

namespace deeppipe {

using FileNames = std::set<std::string>;

// The names in a folder that match a regular expression. A missing folder has none.
FileNames FilesMatching(const std::filesystem::path& folder, const std::string& pattern);

class OutputFolder {
 public:
  // Takes the lock, and finishes or undoes what a killed command has left. Throws UserError.
  explicit OutputFolder(std::filesystem::path path,
                        FolderLock::IfBusy if_busy = FolderLock::IfBusy::kRefuse);
  // Without a Commit, the folder is left as it was found.
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  // Throws UserError if one of `names` is taken by a file that is not among `earlier`, which are
  // the files that this kind of command has made here before.
  void RequireFree(const FileNames& names, const FileNames& earlier = {}) const;

  // A hidden folder in which to write the new files.
  std::filesystem::path Draft() const;
  // The draft's files take the place of the `earlier` ones. Whenever the process is killed, any
  // reader finds either all of the old files or all of the new. Throws as RequireFree does.
  void Commit(const FileNames& earlier) const;

 private:
  void Publish() const;
  void SwitchView(const FileNames& names) const;

  std::filesystem::path path_;
  FolderLock lock_;
  std::filesystem::path work_;
};

}  // namespace deeppipe
