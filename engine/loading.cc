#include "engine/loading.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "engine/messages.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhat = "the checkpoint to load";

// Thrown on all ranks at once.
struct SharedDamage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The coordinator chooses, since the run may add a checkpoint at any time.
std::vector<fs::path> ChooseTogether(World& world, const CheckpointChoice& choice,
                                     std::span<const fs::path> damaged) {
  std::string joined;
  world.Together(
      [&] {
        if (!world.is_coordinator()) return;
        for (const fs::path& folder : Choose(choice, damaged)) joined += folder.string() + '\0';
      },
      kWhat);
  std::istringstream names(world.Broadcast(joined, kWhat));
  std::vector<fs::path> chosen;
  for (std::string name; std::getline(names, name, '\0');) chosen.emplace_back(name);
  return chosen;
}

bool RunHasRemovedOne(World& world, std::span<const fs::path> chosen) {
  const auto is_gone = [](const fs::path& folder) {
    return !fs::exists(fs::symlink_status(folder));
  };
  const bool gone = world.is_coordinator() && std::ranges::any_of(chosen, is_gone);
  return !world.Broadcast(gone ? "gone" : "", kWhat).empty();
}

}  // namespace

void ReadTogether(World& world, FunctionRef<void()> read) {
  std::string fault;
  world.Together(
      [&] {
        try {
          read();
        } catch (const DamagedCheckpoint& damage) {
          fault = damage.what();
        }
      },
      kWhat);
  if (const std::optional<int> rank = world.FirstRank(!fault.empty(), kWhat)) {
    throw SharedDamage(world.Broadcast(fault, kWhat, *rank));
  }
}

std::vector<fs::path> UseStoredRun(World& world, const CheckpointChoice& choice,
                                   FunctionRef<void(StoredRun&)> use) {
  std::vector<fs::path> damaged;
  std::vector<std::string> faults;
  while (true) {
    const std::vector<fs::path> chosen = ChooseTogether(world, choice, damaged);
    if (chosen.empty()) {
      throw SharedError(
          fmt::format("every checkpoint of {} is damaged ({}); restore one from a copy, or start a "
                      "new run in another folder",
                      choice.run.string(), faults.front()),
          /*bad_input=*/true);
    }
    try {
      std::optional<StoredRun> stored;
      ReadTogether(world, [&] { stored.emplace(chosen); });
      use(*stored);
      for (const std::string& fault : faults) {
        Warn(world, "a checkpoint is damaged: {}. Falling back to {}", fault, chosen[0].string());
      }
      if (chosen.size() > 1) Say(world, "averaging steps {}", fmt::join(stored->Steps(), ", "));
      return damaged;
    } catch (const SharedDamage& damage) {
      if (RunHasRemovedOne(world, chosen)) continue;
      if (!choice.falls_back()) {
        throw SharedError(fmt::format("{}; move that checkpoint out of the run, or choose another",
                                      damage.what()),
                          /*bad_input=*/true);
      }
      damaged.push_back(chosen[0]);
      faults.emplace_back(damage.what());
    }
  }
}

}  // namespace deeppipe
