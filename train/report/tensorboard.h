// Writes numbers and text in the event files that TensorBoard reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

#include "runtime/io/files.h"

namespace deeppipe {

// Each job adds a file to the folder.
class EventFile {
 public:
  // Tells readers to drop what earlier files hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void Append(int64_t step, std::span<const std::pair<std::string, double>> scalars);
  void AppendText(int64_t step, const std::string& tag, const std::string& markdown);

 private:
  AppendedFile file_;
};

}  // namespace deeppipe
