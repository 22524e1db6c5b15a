#include "data/corpus_folder.h"

#include <algorithm>
#include <optional>

#include "data/corpus_file.h"
#include "data/vocabulary.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifestFile = "corpus.txtpb";
constexpr const char* kSpmFile = "spm.model";

uint32_t TextChecksum(std::string_view text) { return Crc32(std::as_bytes(std::span(text))); }

uint32_t ManifestChecksum(proto::CorpusManifest manifest) {
  manifest.clear_checksum();
  return TextChecksum(manifest.SerializeAsString());
}

// A run can resume on any corpus that has the same tokens.
uint32_t TokensChecksum(proto::CorpusManifest manifest) {
  manifest.clear_references();
  return ManifestChecksum(manifest);
}

UserError ChangedFile(const fs::path& path) {
  return UserError(
      "{} is damaged or was edited; copy the corpus again, or rerun `deeppipe prepare`",
      path.string());
}

FileNames ListedFiles(const proto::CorpusManifest& manifest) {
  FileNames files;
  for (const auto& listed : manifest.train()) files.insert(listed.file());
  for (const auto& listed : manifest.valid()) files.insert(listed.file());
  return files;
}

bool Exists(const fs::path& path) {
  std::error_code missing;
  return fs::exists(path, missing);
}

FileNames ShardsIn(const fs::path& folder) {
  return FilesMatching(folder, R"((train|valid)\.[\w-]+\.\d+\.[0-9a-f]{8}\.shard)");
}

std::optional<proto::CorpusManifest> SoundManifest(const fs::path& folder) {
  try {
    return ReadCorpusManifest(folder);
  } catch (const UserError&) {
    return std::nullopt;
  }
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
  const auto is_whole = [](int files) { return files == 0 || files == 2 || files == 3; };
  if (info.documents()) sound &= is_whole(manifest.train_size()) && is_whole(manifest.valid_size());
  for (const auto& language : info.target_languages()) sound &= in_vocabulary(language.tag_id());
  for (const std::string& file : ListedFiles(manifest)) {
    sound &= file.ends_with(".shard") && file.find('/') == std::string::npos;
  }
  if (!sound) throw ChangedFile(path);
  return manifest;
}

std::string ReadCorpusSpm(const fs::path& folder, const proto::CorpusManifest& manifest) {
  if (!manifest.has_spm_checksum()) return "";
  std::string model = ReadFile(folder / kSpmFile, kMaxSpmBytes);
  if (TextChecksum(model) != manifest.spm_checksum()) throw ChangedFile(folder / kSpmFile);
  return model;
}

CorpusDraft::CorpusDraft(const Options& options)
    : out_(options.out), overwrite_(options.overwrite), earlier_(ShardsIn(options.out)) {
  const FileNames beside_shards = {kManifestFile, kSpmFile};
  const fs::path spm = options.out / kSpmFile;
  // A damaged corpus is still ours to replace, so its files are known by their names.
  const std::optional<proto::CorpusManifest> before = SoundManifest(options.out);
  if ((!earlier_.empty() && Exists(options.out / kManifestFile)) || before) {
    earlier_.insert(beside_shards.begin(), beside_shards.end());
  }
  if (before && !before->has_spm_checksum()) earlier_.erase(kSpmFile);
  has_own_spm_ =
      !options.own_spm.empty() && Exists(spm) && ReadFile(spm, kMaxSpmBytes) == options.own_spm;
  out_.RequireFree(has_own_spm_ ? FileNames{kManifestFile} : beside_shards, earlier_);
}

void CorpusDraft::Commit(proto::CorpusManifest manifest, std::string_view spm_model) const {
  const bool has_marks = manifest.train_size() == 3 || manifest.valid_size() == 3;
  manifest.set_format_version(!manifest.info().documents() ? 1 : has_marks ? 3 : 2);
  if (!spm_model.empty()) manifest.set_spm_checksum(TextChecksum(spm_model));
  manifest.set_checksum(ManifestChecksum(manifest));
  // A shard's name has its checksum.
  const std::optional<proto::CorpusManifest> before = SoundManifest(out_.path());
  const bool same = before ? TokensChecksum(*before) == TokensChecksum(manifest)
                           : std::ranges::includes(ListedFiles(manifest), ShardsIn(out_.path()));
  if (!same && !overwrite_) {
    throw UserError(
        "{} holds another corpus, without which a run on it cannot resume; choose another --out, "
        "or give --overwrite",
        out_.path().string());
  }
  FileNames replaced = earlier_;
  if (has_own_spm_) {
    replaced.erase(kSpmFile);
  } else if (!spm_model.empty()) {
    WriteFile(folder() / kSpmFile, spm_model);
  }
  WriteFile(folder() / kManifestFile, ToText(manifest));
  out_.Commit(replaced);
}

}  // namespace deeppipe
