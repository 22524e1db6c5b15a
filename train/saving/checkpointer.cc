#include "train/saving/checkpointer.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "engine/messages.h"
#include "runtime/cpu/memory.h"
#include "runtime/io/files.h"
#include "store/checkpoint.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhat = "the checkpoint to be written";

// Renamed first, so that a crash cannot leave part of a checkpoint under a finished one's name.
void Remove(const fs::path& checkpoint) {
  const fs::path doomed = checkpoint.string() + ".partial";
  fs::rename(checkpoint, doomed);
  fs::remove_all(doomed);
}

}  // namespace

Checkpointer::Checkpointer(RankContext rank, const Weights& weights, const Optimizer& optimizer,
                           Options options)
    : rank_(rank), weights_(weights), optimizer_(optimizer), options_(std::move(options)) {}

fs::path Checkpointer::PartialFolder() const { return PartialPath(options_.run, progress_.step()); }

bool Checkpointer::HasRoomFor(int64_t snapshot_bytes) const {
  if (options_.spare_bytes) return snapshot_bytes <= *options_.spare_bytes;
  const World& world = rank_.world;
  int neighbours = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    neighbours += world.host(rank) == world.host(world.rank()) ? 1 : 0;
  }
  return snapshot_bytes * neighbours < cpu::AvailableMemory() / 2;
}

void Checkpointer::Begin(const proto::Progress& progress, bool in_background) {
  Finish();
  progress_ = progress;
  writer_ = std::make_unique<RankFileWriter>(rank_.backend, weights_, optimizer_.owned());
  const bool snapshot = in_background &&
                        (snapshot_.data() != nullptr || HasRoomFor(writer_->SnapshotBytes())) &&
                        writer_->TakeSnapshot(snapshot_);
  file_ = std::async(snapshot ? std::launch::async : std::launch::deferred, [this] {
    fs::create_directories(PartialFolder());
    return writer_->Write(RankFilePath(PartialFolder(), rank_.world.rank()));
  });
  if (!snapshot) file_.wait();
}

bool Checkpointer::file_written() const {
  return saving() && file_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Checkpointer::Finish() {
  if (!saving()) return;
  World& world = rank_.world;
  try {
    std::string file;
    world.Together([&] { file = file_.get().SerializeAsString(); }, kWhat);
    writer_.reset();
    const std::vector<std::string> files = world.AllGather(file, kWhat);
    world.Together(
        [&] {
          if (world.is_coordinator()) Commit(files);
        },
        kWhat);
  } catch (const SharedError& error) {
    std::error_code ignored;
    if (world.is_coordinator()) fs::remove_all(PartialFolder(), ignored);
    throw SharedError(fmt::format("step {} could not be saved: {}. Earlier checkpoints are intact; "
                                  "make room and run the same command to resume",
                                  progress_.step(), error.what()),
                      false);
  }
  std::erase(options_.damaged, CheckpointPath(options_.run, progress_.step()));
  try {
    if (world.is_coordinator() && !keeps_all_) RemoveOld();
  } catch (const fs::filesystem_error& error) {
    Warn(world, "an old checkpoint stays: {}", error.what());
  }
}

void Checkpointer::Commit(const std::vector<std::string>& files) const {
  proto::Manifest manifest = options_.manifest;
  *manifest.mutable_progress() = progress_;
  for (const std::string& file : files) manifest.add_rank_files()->ParseFromString(file);
  CommitCheckpoint(options_.run, manifest);
}

void Checkpointer::RemoveOld() const {
  std::vector<fs::path> whole;
  fs::path best;
  double best_nll = std::numeric_limits<double>::infinity();
  for (const fs::path& checkpoint : ListCheckpoints(options_.run)) {
    if (std::ranges::count(options_.damaged, checkpoint) > 0) continue;
    try {
      const proto::Progress progress = ReadManifest(checkpoint).progress();
      if (progress.has_valid_nll() && progress.valid_nll() < best_nll) {
        best_nll = progress.valid_nll();
        best = checkpoint;
      }
      whole.push_back(checkpoint);
    } catch (const DamagedCheckpoint&) {
      continue;
    }
  }
  for (size_t i = options_.manifest.config().train().keep_checkpoints(); i < whole.size(); ++i) {
    if (whole[i] != best) Remove(whole[i]);
  }
}

}  // namespace deeppipe
