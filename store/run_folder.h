// Takes a folder for a run, and keeps the run's config in it.
#pragma once

#include <filesystem>
#include <span>

#include "proto/config.pb.h"
#include "runtime/io/output_folder.h"

namespace deeppipe {

// Until Tidy, the folder is left as it was found, so that bad input leaves no trace.
class RunFolder {
 public:
  // Takes the lock. Throws UserError if another job has it, or if the run's files would take the
  // place of somebody else's.
  explicit RunFolder(std::filesystem::path path);

  // The names of the files at the top of a run's folder.
  static FileNames Files();

  // A hidden folder on the same disk. It must be empty again by StoreConfig.
  std::filesystem::path Draft() const { return out_.Draft(); }
  // Clears away what killed jobs have left, and sets the damaged checkpoints aside.
  void Tidy(std::span<const std::filesystem::path> damaged) const;
  // If the user has edited the stored config, their version is kept under another name.
  void StoreConfig(const proto::Config& config) const;

 private:
  OutputFolder out_;
};

}  // namespace deeppipe
