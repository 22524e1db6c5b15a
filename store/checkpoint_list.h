// Tells a run's checkpoints apart by their purpose: which a command reads, and which a run keeps.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "proto/checkpoint.pb.h"

namespace deeppipe {

struct ListedCheckpoint {
  std::filesystem::path folder;
  proto::Progress progress;
};

// Those whose manifests are sound, newest first.
std::vector<ListedCheckpoint> ReadCheckpointList(const std::filesystem::path& run);

// What validations are compared by.
struct Yardstick {
  uint64_t valid_fingerprint = 0;
  std::string best_by = "nll";  // As the config has it.

  static Yardstick Of(const proto::Progress& validated) {
    return {validated.valid_fingerprint(), validated.best_by()};
  }
  // Lower is better, and the loss breaks a tie. It is empty if the step was not measured so.
  using Cost = std::pair<double, double>;
  std::optional<Cost> CostOf(const proto::Progress& progress) const;

  auto operator<=>(const Yardstick&) const = default;
};

// Null if the yardstick measures none of them.
const ListedCheckpoint* BestOf(std::span<const ListedCheckpoint> list, const Yardstick& yardstick);

// Those that a run need not keep. It keeps `keep` periodic ones, the best by each yardstick used,
// the newest, and the newest up to `sound_step`. If `keep` is over 1, the one before the newest
// stays too, to fall back on.
std::vector<std::filesystem::path> Surplus(std::span<const ListedCheckpoint> list, int keep,
                                           int64_t sound_step);

// The weights that a user asks for.
struct CheckpointChoice {
  std::filesystem::path run;   // Or one checkpoint's folder.
  std::string which = "last";  // Or "best", or a step.
  int average = 1;             // Over that checkpoint and the periodic ones before it.

  bool falls_back() const { return which == "last" && average == 1; }
};

// Newest first. A choice that falls back passes over the `damaged` ones, and gives nothing if all
// are. Throws UserError.
std::vector<std::filesystem::path> Choose(const CheckpointChoice& choice,
                                          std::span<const std::filesystem::path> damaged);

}  // namespace deeppipe
