#include "engine/loading.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "engine/messages.h"
#include "runtime/error.h"
#include "store/stored_run.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhat = "the checkpoint to load";

std::list<CheckpointReader> OpenNewest(const fs::path& run, int count) {
  const std::vector<fs::path> folders = ListCheckpoints(run);
  if (count < 1 || count > std::ssize(folders)) {
    throw UserError(
        "--average={}, but {} holds {} checkpoint(s); train.keep_checkpoints sets how many a run "
        "keeps",
        count, run.string(), folders.size());
  }
  return {folders.begin(), folders.begin() + count};
}

void ReadMean(std::list<CheckpointReader>& checkpoints, const std::string& name,
              std::span<float> values) {
  std::vector<double> sums(values.size());
  for (CheckpointReader& checkpoint : checkpoints) {
    checkpoint.Read(name, Field::kWeights, 0, values);
    std::ranges::transform(sums, values, sums.begin(), std::plus());
  }
  std::ranges::transform(sums, values.begin(), [&](double sum) {
    return static_cast<float>(sum / static_cast<double>(checkpoints.size()));
  });
}

}  // namespace

std::vector<fs::path> LoadNewestWhole(World& world, const fs::path& run,
                                      FunctionRef<void(CheckpointReader&)> load) {
  std::vector<fs::path> damaged;
  std::vector<std::string> faults;
  // The coordinator's list counts, since another job may add to it at any time.
  const std::vector<fs::path> checkpoints = ListCheckpoints(run);
  while (true) {
    const fs::path checkpoint = world.Broadcast(
        damaged.size() < checkpoints.size() ? checkpoints[damaged.size()] : "", kWhat);
    std::string fault;
    world.Together(
        [&] {
          if (checkpoint.empty()) RefuseDamagedRun(run, faults.empty() ? "" : faults.front());
          try {
            CheckpointReader reader(checkpoint);
            load(reader);
          } catch (const DamagedCheckpoint& damage) {
            fault = damage.what();
          }
        },
        kWhat);
    fault = std::ranges::max(world.AllGather(fault, kWhat));
    if (fault.empty()) {
      for (const std::string& earlier : faults) {
        Warn(world, "a checkpoint is damaged: {}. Falling back to {}", earlier,
             checkpoint.string());
      }
      return damaged;
    }
    damaged.push_back(checkpoint);
    faults.push_back(fault);
  }
}

void ReadWeights(World& world, const fs::path& run, int average,
                 FunctionRef<void(const proto::Manifest&, TensorSource)> use) {
  if (average == 1) {
    LoadNewestWhole(world, run, [&](CheckpointReader& checkpoint) {
      use(checkpoint.manifest(), [&](const TensorInfo& tensor, std::span<float> values) {
        checkpoint.Read(tensor.name, Field::kWeights, 0, values);
      });
    });
    return;
  }
  std::vector<int64_t> steps;
  world.Together(
      [&] {
        try {
          std::list<CheckpointReader> checkpoints = OpenNewest(run, average);
          for (const auto& each : checkpoints) steps.push_back(each.manifest().progress().step());
          use(checkpoints.front().manifest(),
              [&](const TensorInfo& tensor, std::span<float> values) {
                ReadMean(checkpoints, tensor.name, values);
              });
        } catch (const DamagedCheckpoint& damage) {
          throw UserError("{}; move that checkpoint out of the run to average the others",
                          damage.what());
        }
      },
      kWhat);
  const std::string list = fmt::format("{}", fmt::join(steps, ", "));
  world.RequireSame(list, "list of checkpoints", "wait until the run has stopped saving");
  Say(world, "averaging steps {}", list);
}

}  // namespace deeppipe
