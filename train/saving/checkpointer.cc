#include "train/saving/checkpointer.h"

#include <fmt/format.h>
#include <glog/logging.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "engine/messages.h"
#include "runtime/cpu/memory.h"
#include "runtime/io/files.h"
#include "runtime/work_clock.h"
#include "store/checkpoint.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhat = "the checkpoint to be written";

}  // namespace

Checkpointer::Checkpointer(RankContext rank, const Weights& weights, const Optimizer& optimizer,
                           Options options)
    : rank_(rank), weights_(weights), optimizer_(optimizer), options_(std::move(options)) {
  constexpr std::string_view kListing = "the list of checkpoints";
  std::string best;
  rank_.world.Together(
      [&] {
        if (rank_.world.is_coordinator()) list_ = ReadCheckpointList(options_.run);
        if (!list_.empty()) inherited_step_ = list_.front().progress.step();
        const ListedCheckpoint* listed = BestThatOpens();
        if (listed != nullptr) best = listed->progress.SerializeAsString();
      },
      kListing);
  best = rank_.world.Broadcast(best, kListing);
  if (!best.empty()) CHECK(best_.emplace().ParseFromString(best));
}

// A damaged best would keep sound ones from being saved in its place.
const ListedCheckpoint* Checkpointer::BestThatOpens() {
  while (const ListedCheckpoint* best = BestOf(list_, options_.yardstick)) {
    try {
      const CheckpointReader reader(best->folder);
      return best;
    } catch (const DamagedCheckpoint& damage) {
      Warn(rank_.world, "the best checkpoint is damaged, and is set aside: {}", damage.what());
      SetAside(best->folder);
      list_.erase(list_.begin() + (best - list_.data()));
    }
  }
  return nullptr;
}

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
  if (WouldBeBest(progress_)) best_ = progress_;
  writer_ = std::make_unique<RankFileWriter>(rank_.backend, weights_, optimizer_.owned(),
                                             progress.updates() > 0);
  const bool snapshot = in_background &&
                        (snapshot_.data() != nullptr || HasRoomFor(writer_->SnapshotBytes())) &&
                        writer_->TakeSnapshot(snapshot_);
  file_ = std::async(snapshot ? std::launch::async : std::launch::deferred, [this, snapshot] {
    std::optional<WorkingThread> working;
    if (snapshot) working.emplace();
    fs::create_directories(PartialFolder());
    return writer_->Write(RankFilePath(PartialFolder(), rank_.world.rank()));
  });
  if (!snapshot) file_.wait();
}

bool Checkpointer::file_written() const {
  return file_.valid() && file_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Checkpointer::Finish() {
  if (!file_.valid()) return;
  World& world = rank_.world;
  try {
    std::string file;
    world.Together([&] { file = file_.get().SerializeAsString(); }, kWhat);
    writer_.reset();
    const std::vector<std::string> files = world.Gather(file, kWhat);
    world.Together(
        [&] {
          if (world.is_coordinator()) Commit(files);
        },
        kWhat);
  } catch (const SharedError& error) {
    std::error_code ignored;
    if (world.is_coordinator()) fs::remove_all(PartialFolder(), ignored);
    const char* cure = error.bad_input() ? "lower optimizer.lr" : "make room";
    throw SharedError(
        fmt::format("step {} could not be saved: {}. {}; {}, and run the command again",
                    progress_.step(), error.what(), WhatRemains(), cure),
        false);
  }
  RemoveSurplus();
}

void Checkpointer::Commit(const std::vector<std::string>& files) {
  proto::Manifest manifest = options_.manifest;
  *manifest.mutable_progress() = progress_;
  for (const std::string& file : files) CHECK(manifest.add_rank_files()->ParseFromString(file));
  CommitCheckpoint(options_.run, manifest);
  list_.insert(list_.begin(), {CheckpointPath(options_.run, progress_.step()), progress_});
  may_have_surplus_ = true;
}

bool Checkpointer::WouldBeBest(const proto::Progress& validated) const {
  const std::optional<Yardstick::Cost> cost = options_.yardstick.CostOf(validated);
  return cost && (!best_ || cost < options_.yardstick.CostOf(*best_));
}

void Checkpointer::AddValidation(const proto::Progress& validated) {
  std::string amended;
  rank_.world.Together(
      [&] {
        if (list_.empty()) return;
        proto::Manifest manifest = ReadManifest(list_.front().folder);
        proto::Progress& progress = *manifest.mutable_progress();
        progress.clear_owes_validation();
        progress.MergeFrom(validated);
        WriteManifest(list_.front().folder, manifest);
        list_.front().progress = progress;
        amended = progress.SerializeAsString();
        may_have_surplus_ = true;
      },
      kWhat);
  CHECK(progress_.ParseFromString(rank_.world.Broadcast(amended, kWhat)));
  if (WouldBeBest(progress_)) best_ = progress_;
}

void Checkpointer::Trust(int64_t step, int64_t sound_step) {
  sound_step_ = sound_step;
  trusted_step_ = step;
  RemoveSurplus();
}

void Checkpointer::Withdraw() {
  if (progress_.step() <= trusted_step_) Finish();
  const bool unfinished = file_.valid();
  file_ = {};  // This waits for the writer.
  rank_.world.Together([] {}, kWhat);
  std::error_code ignored;
  if (unfinished && rank_.world.is_coordinator()) fs::remove_all(PartialFolder(), ignored);
  while (!list_.empty() &&
         list_.front().progress.step() > std::max(trusted_step_, inherited_step_)) {
    Remove(fs::path(list_.front().folder));
  }
}

std::string Checkpointer::WhatRemains() const {
  if (list_.empty()) return "The run has no checkpoint";
  return fmt::format("The checkpoint of step {} is intact", list_.front().progress.step());
}

std::string Checkpointer::HowToGoBack() const {
  if (list_.size() < 2) return "The run resumed with these weights, and has no earlier checkpoint";
  return fmt::format(
      "The run resumed with these weights: move {} aside, to resume from the one before",
      list_.front().folder.string());
}

void Checkpointer::RemoveSurplus() {
  if (!may_have_surplus_ || list_.front().progress.step() > trusted_step_) return;
  may_have_surplus_ = false;
  const int keep = options_.manifest.config().train().keep_checkpoints();
  for (const fs::path& checkpoint : Surplus(list_, keep, sound_step_)) Remove(checkpoint);
}

void Checkpointer::Remove(const fs::path& checkpoint) {
  std::erase_if(list_, [&](const ListedCheckpoint& listed) { return listed.folder == checkpoint; });
  try {
    if (fs::exists(checkpoint)) RemoveCheckpoint(checkpoint);
  } catch (const fs::filesystem_error& error) {
    Warn(rank_.world, "an old checkpoint stays: {}", error.what());
  }
}

}  // namespace deeppipe
