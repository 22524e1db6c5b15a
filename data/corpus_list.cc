#include "data/corpus_list.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/special_ids.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

std::string KindOf(const proto::CorpusInfo& info) {
  return info.documents() ? "documents" : info.parallel() ? "sentence pairs" : "single sentences";
}

std::string TagsOf(const proto::CorpusInfo& info) {
  proto::CorpusInfo tags;
  if (info.parallel()) *tags.mutable_target_languages() = info.target_languages();
  return tags.SerializeAsString();
}

void RequireAlike(const Corpus& mixed, const Corpus& next, const std::string& name) {
  const std::string& first = mixed.mixture()->parts().front().name;
  if (KindOf(next.info) != KindOf(mixed.info)) {
    throw UserError("{} has {}, but {} has {}; mix only corpora of one kind", name,
                    KindOf(next.info), first, KindOf(mixed.info));
  }
  if (next.spm_model != mixed.spm_model) {
    throw UserError(
        "{} has another vocabulary than {}; make all corpora of a mixture with one tokeniser, as "
        "`prepare --spm=FIRST/spm.model` does",
        name, first);
  }
  if (TagsOf(next.info) != TagsOf(mixed.info)) {
    throw UserError("{} has other target languages than {}; prepare them as one corpus", name,
                    first);
  }
  if (next.info.vocab_size() != mixed.info.vocab_size()) {
    throw UserError(
        "{} has a vocabulary of {}, but {} has {}; make all corpora of a mixture with one "
        "tokeniser, and one --vocab_size",
        name, next.info.vocab_size(), first, mixed.info.vocab_size());
  }
  for (const Mixture::Part& part : mixed.mixture()->parts()) {
    if (part.fingerprint != next.info.train_fingerprint()) continue;
    throw UserError("{} has the same training text as {}; name it once, and give it more weight",
                    name, part.name);
  }
}

// Chats often end with another token than plain text does, and generation must stop at both.
void AddEnds(const proto::CorpusInfo& next, proto::CorpusInfo& info) {
  std::vector<int32_t> ends = EndsOf(info);
  if (std::ranges::count(ends, next.eos_id()) > 0) return;
  ends.push_back(next.eos_id());
  info.mutable_ends()->mutable_ids()->Assign(ends.begin(), ends.end());
}

// `first` is where the part's examples will start.
void AddDirections(std::vector<StoredDirection> own, const std::string& name, int part,
                   int64_t first, std::vector<StoredDirection>& all) {
  for (StoredDirection& direction : own) {
    direction.name = name + ":" + direction.name;
    direction.part = part;
    for (StoredDirection::Run& run : direction.runs) run.first += first;
    all.push_back(std::move(direction));
  }
}

}  // namespace

std::vector<std::string> FoldersOf(const std::string& data, const std::filesystem::path& base) {
  if (std::error_code absent; is_directory(base / data, absent)) return {data};
  std::vector<std::string> folders;
  std::istringstream list(data + ",");
  for (std::string folder; std::getline(list, folder, ','); folders.push_back(folder)) {
    if (folder.empty())
      throw UserError("--data={} has an empty name; write folders with one comma between them",
                      data);
  }
  return folders;
}

Corpus OpenCorpora(const std::string& data, const proto::CorpusInfo* model, int window) {
  const std::vector<std::string> folders = FoldersOf(data);
  if (folders.size() == 1) return OpenCorpus(data, model, window);
  Corpus mixed = {.train = std::make_unique<Mixture>()};
  auto& train = static_cast<Mixture&>(*mixed.train);
  auto valid = std::make_unique<JoinedExamples>();
  uint64_t fingerprint = 0;
  bool knows_bytes = true;
  for (int part = 0; part < std::ssize(folders); ++part) {
    const std::string& name = folders[part];
    Corpus next = OpenCorpus(name, model, window);
    if (part == 0) {
      mixed.info = next.info;
      mixed.spm_model = next.spm_model;
    } else {
      RequireAlike(mixed, next, name);
      AddEnds(next.info, mixed.info);
    }
    fingerprint = MixWords(fingerprint, next.info.train_fingerprint());
    AddDirections(next.train_directions, name, part, train.size(), mixed.train_directions);
    train.Add(std::move(next.train), name, next.info.train_fingerprint());
    if (!next.valid) continue;
    AddDirections(next.valid_directions, name, part, valid->size(), mixed.valid_directions);
    for (const auto& [pair, text] : next.valid_references)
      mixed.valid_references[valid->size() + pair] = text;
    // A sum does not depend on the corpora's order, and leaves a lone one's as it is.
    mixed.valid_fingerprint += next.valid_fingerprint;
    mixed.valid_bytes += next.valid_bytes;
    knows_bytes &= next.valid_bytes > 0;
    valid->Join(std::move(next.valid));
  }
  mixed.info.set_train_fingerprint(fingerprint);
  if (!knows_bytes) mixed.valid_bytes = 0;
  if (valid->size() > 0) mixed.valid = std::move(valid);
  return mixed;
}

}  // namespace deeppipe
