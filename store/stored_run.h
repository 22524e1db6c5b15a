// Finds the checkpoint that describes a run.
#pragma once

#include <filesystem>
#include <string>

#include "proto/checkpoint.pb.h"

namespace deeppipe {

struct StoredRun {
  std::filesystem::path checkpoint;
  proto::Manifest manifest;
};

// Opens the newest checkpoint whose manifest is sound. Throws UserError if there is none.
StoredRun OpenStoredRun(const std::filesystem::path& run);

// Throws the UserError for a run that has only damaged checkpoints.
[[noreturn]] void RefuseDamagedRun(const std::filesystem::path& run, const std::string& fault);

}  // namespace deeppipe
