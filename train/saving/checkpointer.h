// Saves a run's checkpoints, and removes old ones. Where memory allows, training goes on meanwhile.
#pragma once

#include <filesystem>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/rank_context.h"
#include "proto/checkpoint.pb.h"
#include "store/checkpoint_list.h"
#include "train/optimizer/optimizer.h"
#include "train/saving/rank_file_writer.h"

namespace deeppipe {

// Every rank writes its file into a folder with a provisional name. The coordinator then adds the
// manifest and renames the folder, so a crash at any moment leaves no half of a checkpoint.
class Checkpointer {
 public:
  struct Options {
    std::filesystem::path run;
    proto::Manifest manifest;  // All of it but the progress and the ranks' files.
    Yardstick yardstick;
    // The memory that a CPU rank can spare for a copy of its state. A GPU rank copies to its host.
    std::optional<int64_t> spare_bytes;
  };
  // A collective, which reads what the run has saved so far.
  Checkpointer(RankContext rank, const Weights& weights, const Optimizer& optimizer,
               Options options);

  // Collectives. Begin first finishes the save before it. A failed write throws SharedError.
  void Begin(const proto::Progress& progress, bool in_background);
  void Finish();
  // Adds a validation that came late to the newest checkpoint.
  void AddValidation(const proto::Progress& validated);
  // Takes back what this job has saved of weights that were never trusted.
  void Withdraw();
  // On the coordinator, a sentence that names the checkpoint from which the run would resume.
  std::string WhatRemains() const;
  // Likewise, for a job whose very first weights did not work.
  std::string HowToGoBack() const;

  // Says that the weights up to this step have given finite results. Only such a checkpoint can
  // push an older one out. The newest one up to `sound_step`, after which the loss jumped, stays.
  void Trust(int64_t step, int64_t sound_step);

  // The checkpoint that validated best, if any did.
  const std::optional<proto::Progress>& best() const { return best_; }
  bool WouldBeBest(const proto::Progress& validated) const;
  // Whether this rank's part of the save is done, so that Finish would not wait for it.
  bool file_written() const;

 private:
  const ListedCheckpoint* BestThatOpens();
  std::filesystem::path PartialFolder() const;
  bool HasRoomFor(int64_t snapshot_bytes) const;
  void Commit(const std::vector<std::string>& files);
  void RemoveSurplus();
  void Remove(const std::filesystem::path& checkpoint);

  RankContext rank_;
  const Weights& weights_;
  const Optimizer& optimizer_;
  Options options_;
  std::vector<ListedCheckpoint> list_;  // Only the coordinator has it.
  std::optional<proto::Progress> best_;
  int64_t inherited_step_ = -1;  // Of the newest checkpoint that an earlier job saved.
  int64_t trusted_step_ = -1;
  int64_t sound_step_ = -1;
  bool may_have_surplus_ = false;
  proto::Progress progress_;  // Of the save that was begun last.
  Buffer snapshot_;           // Kept between saves, because fresh pages cost more than the copy.
  std::unique_ptr<RankFileWriter> writer_;
  std::future<proto::RankFile> file_;  // After `writer_`, so that it ends first.
};

}  // namespace deeppipe
