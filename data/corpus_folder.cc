#include "data/corpus_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <set>

#include "data/corpus_file.h"
#include "data/vocabulary.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifestFile = "corpus.txtpb";
constexpr std::string_view kSpmFile = "spm.model";
constexpr std::string_view kDraftSuffix = ".prepare-draft";

uint32_t TextChecksum(std::string_view text) { return Crc32(std::as_bytes(std::span(text))); }

uint32_t ManifestChecksum(proto::CorpusManifest manifest) {
  manifest.clear_checksum();
  return TextChecksum(manifest.SerializeAsString());
}

UserError ChangedFile(const fs::path& path) {
  return UserError(
      "{} is damaged or was edited; copy the corpus again, or rerun `deeppipe prepare`",
      path.string());
}

std::set<std::string> ListedFiles(const proto::CorpusManifest& manifest) {
  std::set<std::string> files;
  for (const auto& listed : manifest.train()) files.insert(listed.file());
  for (const auto& listed : manifest.valid()) files.insert(listed.file());
  return files;
}

bool Exists(const fs::path& path) {
  std::error_code missing;
  return fs::exists(path, missing);
}

}  // namespace

proto::CorpusManifest ReadCorpusManifest(const fs::path& folder) {
  const fs::path path = folder / kManifestFile;
  if (!Exists(path)) {
    throw UserError("there is no prepared corpus at {}{}; make one with `deeppipe prepare`",
                    folder.string(), Exists(folder) ? ", which has no corpus.txtpb" : "");
  }
  proto::CorpusManifest manifest;
  MergeTextFile(path, manifest);
  const proto::CorpusInfo& info = manifest.info();
  const auto in_vocabulary = [&info](int id) { return id >= 0 && id < info.vocab_size(); };
  bool sound = manifest.checksum() == ManifestChecksum(manifest) && manifest.train_size() > 0 &&
               info.vocab_size() <= kMaxVocabSize && in_vocabulary(info.eos_id());
  for (const auto& language : info.target_languages()) sound &= in_vocabulary(language.tag_id());
  for (const std::string& file : ListedFiles(manifest)) {
    sound &= file.ends_with(".shard") && file.find('/') == std::string::npos;
  }
  if (!sound) throw ChangedFile(path);
  return manifest;
}

std::string ReadCorpusSpm(const fs::path& folder, const proto::CorpusManifest& manifest) {
  std::string model = ReadFile(folder / kSpmFile, kMaxSpmBytes);
  if (TextChecksum(model) != manifest.spm_checksum()) throw ChangedFile(folder / kSpmFile);
  return model;
}

CorpusDraft::CorpusDraft(const fs::path& out, std::string_view own_spm) : out_(fs::absolute(out)) {
  if (!out_.has_filename()) out_ = out_.parent_path();
  if (Exists(out_ / kSpmFile) && !Exists(out_ / kManifestFile) &&
      ReadFile(out_ / kSpmFile, kMaxSpmBytes) != own_spm) {
    throw UserError("{} is not part of a prepared corpus, and would be lost; choose another --out",
                    (out / kSpmFile).string());
  }
  // An existing folder may be a mount point, so its draft goes inside it.
  const bool inside = Exists(out_);
  CreateOutputFolder(inside ? out_ : out_.parent_path());
  draft_ = inside
               ? out_ / kDraftSuffix
               : out_.parent_path() / fmt::format(".{}{}", out_.filename().string(), kDraftSuffix);
  CreateOutputFolder(draft_);
  lock_ = open(draft_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // Some network file systems have no locks, and fail in other ways.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    throw UserError(
        "another `deeppipe prepare` is writing {}; wait for it, or choose another --out",
        out.string());
  }
  for (const auto& left_by_a_crash : fs::directory_iterator(draft_)) fs::remove(left_by_a_crash);
}

CorpusDraft::~CorpusDraft() {
  std::error_code already_renamed;
  fs::remove_all(draft_, already_renamed);
  close(lock_);
}

void CorpusDraft::Commit(proto::CorpusManifest manifest, std::string_view spm_model) {
  manifest.set_format_version(manifest.format_version());
  manifest.set_spm_checksum(TextChecksum(spm_model));
  manifest.set_checksum(ManifestChecksum(manifest));
  WriteFile(draft_ / kSpmFile, spm_model);
  WriteFile(draft_ / kManifestFile, ToText(manifest));
  if (draft_.parent_path() == out_) {
    MoveIntoExistingFolder(manifest);
  } else {
    fs::rename(draft_, out_);
  }
  SyncFolder(draft_.parent_path());
}

void CorpusDraft::MoveIntoExistingFolder(const proto::CorpusManifest& manifest) const {
  std::set<std::string> stale;
  try {
    stale = ListedFiles(ReadCorpusManifest(out_));
  } catch (const UserError&) {
    // Without a sound manifest, no file is known to be ours to remove.
    stale.clear();
  }
  for (const std::string& file : ListedFiles(manifest)) {
    fs::rename(draft_ / file, out_ / file);
    stale.erase(file);
  }
  SyncFolder(out_);
  fs::rename(draft_ / kSpmFile, out_ / kSpmFile);
  fs::rename(draft_ / kManifestFile, out_ / kManifestFile);
  SyncFolder(out_);
  for (const std::string& file : stale) fs::remove(out_ / file);
}

}  // namespace deeppipe
