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
#include "train/saving/rank_file_writer.h"

namespace deeppipe {

// Every rank writes its file into a folder with a provisional name. The coordinator then adds the
// manifest and renames the folder, so a crash at any moment leaves no half of a checkpoint.
class Checkpointer {
 public:
  struct Options {
    std::filesystem::path run;
    proto::Manifest manifest;                    // All of it but the progress and the ranks' files.
    std::vector<std::filesystem::path> damaged;  // These are never removed.
    // The memory that a CPU rank can spare for a copy of its state. A GPU rank copies to its host.
    std::optional<int64_t> spare_bytes;
  };
  Checkpointer(RankContext rank, const Weights& weights, const Optimizer& optimizer,
               Options options);

  // Collectives. Begin first finishes the save before it. A failed write throws SharedError.
  void Begin(const proto::Progress& progress, bool in_background);
  void Finish();

  // From now on, no checkpoint is removed.
  void KeepAll() { keeps_all_ = true; }

  bool saving() const { return file_.valid(); }
  // Whether this rank's part of the save is done, so that Finish would not wait for it.
  bool file_written() const;

 private:
  std::filesystem::path PartialFolder() const;
  bool HasRoomFor(int64_t snapshot_bytes) const;
  void Commit(const std::vector<std::string>& files) const;
  void RemoveOld() const;

  RankContext rank_;
  const Weights& weights_;
  const Optimizer& optimizer_;
  Options options_;
  bool keeps_all_ = false;
  proto::Progress progress_;
  Buffer snapshot_;  // Kept between saves, because fresh pages cost more than the copy.
  std::unique_ptr<RankFileWriter> writer_;
  std::future<proto::RankFile> file_;  // After `writer_`, so that it ends first.
};

}  // namespace deeppipe
