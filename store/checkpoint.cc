#include "store/checkpoint.h"

#include <glog/logging.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <map>
#include <regex>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "store/upgrade.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "files hold memory's own bytes");

constexpr std::string_view kManifestName = "manifest.bin";
constexpr uint32_t kFormatVersion = 2;
constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;

// Every version starts this way. The checksum covers all that follows it, so that a damaged
// version number does not pass for a newer one.
struct ManifestHeader {
  std::array<char, 8> magic = {'d', 'p', 'i', 'p', 'e', 'c', 'k', 'p'};
  uint32_t checksum = 0;
  uint32_t version = kFormatVersion;
};

uint32_t ManifestChecksum(const std::string& file) {
  return Crc32(std::as_bytes(std::span(file)).subspan(offsetof(ManifestHeader, version)));
}

bool AllFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace

void WriteManifest(const fs::path& checkpoint, const proto::Manifest& manifest) {
  ManifestHeader header;
  std::string file(sizeof(header), '\0');
  CHECK(manifest.AppendToString(&file));
  std::memcpy(file.data(), &header, sizeof(header));
  header.checksum = ManifestChecksum(file);
  std::memcpy(file.data(), &header, sizeof(header));
  WriteFile(checkpoint / kManifestName, file);
}

fs::path CheckpointPath(const fs::path& run, int64_t step) {
  return run / "checkpoints" / fmt::format("step-{:08}", step);
}

fs::path PartialPath(const fs::path& run, int64_t step) {
  return CheckpointPath(run, step) += ".partial";
}

fs::path RankFilePath(const fs::path& checkpoint, int rank) {
  return checkpoint / fmt::format("shard-{}.bin", rank);
}

std::vector<fs::path> ListCheckpoints(const fs::path& run) {
  std::error_code absent;
  if (fs::exists(run / kManifestName, absent)) return {run};
  const std::regex finished(R"(step-(\d{8,18}))");
  std::map<int64_t, fs::path, std::greater<>> by_step;
  for (const fs::path& path : fs::directory_iterator(run / "checkpoints", absent)) {
    const std::string name = path.filename();
    std::smatch match;
    if (std::regex_match(name, match, finished)) by_step[std::stoll(match[1])] = path;
  }
  std::vector<fs::path> folders;
  folders.reserve(by_step.size());
  for (const auto& [step, path] : by_step) folders.push_back(path);
  return folders;
}

void RankFile::Append(const std::string& name, int64_t first,
                      FunctionRef<std::span<const float>(Field)> values) {
  proto::Piece& piece = *index_.add_pieces();
  piece.set_name(name);
  piece.set_first(first);
  piece.set_offset(index_.bytes());
  for (const Field field : kFields) {
    const std::span<const float> numbers = values(field);
    if (numbers.empty()) break;
    if (field == Field::kWeights && !AllFinite(numbers)) {
      throw UserError("{} has weights that are not finite", name);
    }
    const std::span<const std::byte> bytes = std::as_bytes(numbers);
    piece.set_count(std::ssize(bytes) / int64_t{sizeof(float)});
    piece.add_crc32(Crc32(bytes));
    file_.Write(bytes);
    index_.set_bytes(index_.bytes() + std::ssize(bytes));
  }
}

proto::RankFile RankFile::Commit() {
  file_.Commit();
  return std::move(index_);
}

void CommitCheckpoint(const fs::path& run, const proto::Manifest& manifest) {
  const int64_t step = manifest.progress().step();
  WriteManifest(PartialPath(run, step), manifest);
  const fs::path folder = CheckpointPath(run, step);
  fs::rename(PartialPath(run, step), folder);
  SyncFolder(folder.parent_path());
}

void SetAside(const fs::path& checkpoint) {
  fs::path aside = checkpoint;
  while (fs::exists(aside)) aside += ".damaged";
  fs::rename(checkpoint, aside);
}

// Renamed first, so that a crash cannot leave part of a checkpoint under a finished one's name.
void RemoveCheckpoint(const fs::path& checkpoint) {
  const std::regex own(R"(\..*|manifest\.bin|shard-\d+\.bin)");
  for (const fs::path& file : fs::directory_iterator(checkpoint)) {
    if (std::regex_match(file.filename().string(), own)) continue;
    throw fs::filesystem_error("it holds a file that is not its own", file,
                               std::make_error_code(std::errc::directory_not_empty));
  }
  const fs::path doomed = checkpoint.string() + ".partial";
  fs::rename(checkpoint, doomed);
  fs::remove_all(doomed);
}

proto::Manifest ReadManifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestName;
  std::string file;
  try {
    file = ReadFile(path, kMaxManifestBytes);
  } catch (const UserError&) {
    if (fs::exists(path)) throw;
    throw DamagedCheckpoint(path, "is missing");
  }
  ManifestHeader header;
  if (file.size() < sizeof(header)) throw DamagedCheckpoint(path, "is cut short");
  std::memcpy(&header, file.data(), sizeof(header));
  if (header.magic != ManifestHeader().magic || header.checksum != ManifestChecksum(file)) {
    throw DamagedCheckpoint(path, "fails its checksum");
  }
  if (header.version > kFormatVersion) {
    throw UserError("{} has format version {}, but this deeppipe reads up to {}; use a newer one",
                    path.string(), header.version, kFormatVersion);
  }
  proto::Manifest manifest;
  if (!manifest.ParseFromString(file.substr(sizeof(header)))) {
    throw DamagedCheckpoint(path, "cannot be parsed");
  }
  UpgradeManifest(manifest);
  return manifest;
}

CheckpointReader::CheckpointReader(fs::path folder)
    : folder_(std::move(folder)), manifest_(ReadManifest(folder_)) {
  for (int rank = 0; rank < manifest_.rank_files_size(); ++rank) {
    const fs::path path = RankFilePath(folder_, rank);
    const int64_t expected = manifest_.rank_files(rank).bytes();
    std::FILE* const file = files_.emplace_back(std::fopen(path.c_str(), "rbe"), std::fclose).get();
    if (file == nullptr && errno == ENOENT) throw DamagedCheckpoint(path, "is missing");
    struct stat status {};
    if (file == nullptr || fstat(fileno(file), &status) != 0) {
      throw UserError("cannot read {}: {}", path.string(), std::strerror(errno));
    }
    if (status.st_size != expected) {
      throw DamagedCheckpoint(path, fmt::format("has {} bytes, not {}", status.st_size, expected));
    }
    for (const proto::Piece& piece : manifest_.rank_files(rank).pieces()) {
      if (piece.count() < 0 || piece.count() > expected || piece.first() < 0 ||
          piece.crc32().empty() || piece.crc32_size() > std::ssize(kFields)) {
        throw DamagedCheckpoint(folder_ / kManifestName, "misdescribes " + piece.name());
      }
      pieces_.emplace(piece.name(), Location{rank, &piece});
    }
  }
}

void CheckpointReader::ReadPiece(const Location& location, Field field) {
  const proto::Piece& piece = *location.piece;
  const auto damage = [&](const char* fault) {
    return DamagedCheckpoint(RankFilePath(folder_, location.rank), fault + piece.name());
  };
  if (static_cast<int>(field) >= piece.crc32_size()) return piece_values_.assign(piece.count(), 0);
  piece_values_.resize(piece.count());
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(piece_values_));
  std::FILE* const file = files_[location.rank].get();
  if (piece.offset() < 0 || piece.offset() > manifest_.rank_files(location.rank).bytes() ||
      fseeko(file, piece.offset() + static_cast<int>(field) * std::ssize(bytes), SEEK_SET) != 0 ||
      std::fread(bytes.data(), 1, bytes.size(), file) != bytes.size()) {
    throw damage("cannot be read at ");
  }
  if (Crc32(bytes) != piece.crc32(static_cast<int>(field))) throw damage("fails its checksum in ");
  if (field == Field::kWeights && !AllFinite(piece_values_)) {
    throw damage("has weights that are not finite in ");
  }
}

void CheckpointReader::Read(const std::string& name, Field field, int64_t first,
                            std::span<float> values) {
  const int64_t end = first + std::ssize(values);
  int64_t found = 0;
  for (auto [entry, last] = pieces_.equal_range(name); entry != last; ++entry) {
    const proto::Piece& piece = *entry->second.piece;
    const int64_t from = std::max(first, piece.first());
    const int64_t count = std::min(end - piece.first(), piece.count()) - (from - piece.first());
    if (count <= 0) continue;
    ReadPiece(entry->second, field);
    std::copy_n(&piece_values_[from - piece.first()], count, &values[from - first]);
    found += count;
  }
  if (found != std::ssize(values)) {
    throw DamagedCheckpoint(folder_ / kManifestName, "does not hold all of " + name);
  }
}

}  // namespace deeppipe
