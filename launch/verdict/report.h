// Writes what `deeppipe verdict` found, as a table and as JSON.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/io/output_folder.h"

namespace deeppipe::verdict {

enum class Status : uint8_t { kPassed, kFailed, kSkipped };

// One line of a table of measurements.
using Measurement = nlohmann::ordered_json;

struct Finding {
  Status status = Status::kPassed;
  std::string detail;
  std::map<std::string, double> figures;
  std::vector<Measurement> table;
};

class Report {
 public:
  // Until this is called, it writes no files. Throws UserError if the folder cannot be taken.
  void WriteTo(const std::filesystem::path& folder);

  // Adds or replaces the part's row, and writes both files anew.
  void Set(std::string_view part, Finding finding, double seconds = 0);

  bool clean() const { return Count(Status::kFailed) == 0; }
  std::string Table() const;

 private:
  struct Row {
    std::string_view part;
    Finding finding;
    double seconds = 0;
  };

  int Count(Status status) const;
  std::string Json() const;

  std::optional<OutputFolder> folder_;
  std::vector<Row> rows_;
};

}  // namespace deeppipe::verdict
