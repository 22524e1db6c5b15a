// Finds and reads checkpoints. docs/formats.md gives the format.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "runtime/function_ref.h"
#include "runtime/io/files.h"

namespace deeppipe {

// A file of a checkpoint is missing, cut short or changed.
class DamagedCheckpoint : public std::runtime_error {
 public:
  DamagedCheckpoint(const std::filesystem::path& file, const std::string& fault)
      : std::runtime_error(file.string() + " " + fault) {}
};

// In the order in which a piece stores them.
enum class Field : uint8_t { kWeights, kFirstMoments, kSecondMoments };
inline constexpr Field kFields[] = {Field::kWeights, Field::kFirstMoments, Field::kSecondMoments};

std::filesystem::path CheckpointPath(const std::filesystem::path& run, int64_t step);
// Where a checkpoint is written, until it is whole.
std::filesystem::path PartialPath(const std::filesystem::path& run, int64_t step);
std::filesystem::path RankFilePath(const std::filesystem::path& checkpoint, int rank);
// A run's finished checkpoints, newest first. A checkpoint's own folder gives that one.
std::vector<std::filesystem::path> ListCheckpoints(const std::filesystem::path& run);

// Weights that are not finite throw UserError, and other failures std::system_error.
class RankFile {
 public:
  explicit RankFile(std::filesystem::path path) : file_(std::move(path)) {}

  // Adds a tensor's elements from `first` on. `values` gives as many for each field in turn, until
  // it gives none.
  void Append(const std::string& name, int64_t first,
              FunctionRef<std::span<const float>(Field)> values);
  proto::RankFile Commit();

 private:
  AtomicFile file_;
  proto::RankFile index_;
};

// Adds the manifest to the partial folder of its step, and gives the folder its lasting name.
void CommitCheckpoint(const std::filesystem::path& run, const proto::Manifest& manifest);
// Replaces the manifest of a checkpoint, in one step.
void WriteManifest(const std::filesystem::path& checkpoint, const proto::Manifest& manifest);
// Renames a damaged checkpoint, so that no command takes it for one of the run's.
void SetAside(const std::filesystem::path& checkpoint);
void RemoveCheckpoint(const std::filesystem::path& checkpoint);
// Throws DamagedCheckpoint, or UserError if its format is newer than this build's.
proto::Manifest ReadManifest(const std::filesystem::path& checkpoint);

// It keeps all the files open, so it can go on reading when a live run removes the checkpoint.
class CheckpointReader {
 public:
  explicit CheckpointReader(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  const proto::Manifest& manifest() const { return manifest_; }

  // Reads a tensor's elements from `first` on, and checks them. Moments that were left out are 0.
  // Throws DamagedCheckpoint.
  void Read(const std::string& name, Field field, int64_t first, std::span<float> values);

 private:
  struct Location {
    int rank = 0;
    const proto::Piece* piece = nullptr;
  };
  void ReadPiece(const Location& location, Field field);

  std::filesystem::path folder_;
  proto::Manifest manifest_;
  std::unordered_multimap<std::string_view, Location> pieces_;
  std::vector<std::unique_ptr<std::FILE, int (*)(std::FILE*)>> files_;  // By rank.
  std::vector<float> piece_values_;
};

}  // namespace deeppipe
