// Tells a run's checkpoints apart by their purpose: which a command reads, and which a run keeps.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"

namespace deeppipe {

struct ListedCheckpoint {
  std::filesystem::path folder;
  proto::Progress progress;
};

// Those whose manifests are sound, newest first.
std::vector<ListedCheckpoint> ReadCheckpointList(const std::filesystem::path& run);

// The one with the lowest loss on the validation text of that fingerprint, or null.
const ListedCheckpoint* BestOf(std::span<const ListedCheckpoint> list, uint64_t valid_fingerprint);

// Those that a run need not keep. It keeps `keep` periodic ones, the best on each validation text,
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
