#include "data/corpus.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "data/batching/shuffle.h"
#include "data/corpus_file.h"
#include "data/corpus_folder.h"
#include "data/documents/windows.h"
#include "data/special_ids.h"
#include "data/text/text.h"
#include "data/vocabulary.h"

namespace deeppipe {
namespace {

// Files are checked whole, on opening, until this many pairs have been. That finds any damage to a
// small corpus before step 1, and does not hold up the start on a large one.
constexpr int64_t kPairsCheckedOnOpening = 1'000'000;

std::unique_ptr<Examples> OpenFiles(
    const std::filesystem::path& folder,
    const google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>& files,
    const proto::CorpusInfo& stored, const proto::CorpusInfo& wanted) {
  auto examples = std::make_unique<JoinedExamples>();
  for (const proto::CorpusManifest::File& listed : files) {
    const std::string target = listed.direction().substr(listed.direction().find('-') + 1);
    const Framing framing = {.stored_with_tag = TargetTag(stored, target).has_value(),
                             .tag = TargetTag(wanted, target),
                             .eos = wanted.eos_id()};
    auto file = std::make_unique<MappedCorpusFile>(folder, listed, stored.vocab_size(), framing);
    if (examples->size() < kPairsCheckedOnOpening) file->CheckPairs();
    examples->Join(std::move(file));
  }
  return examples;
}

std::vector<StoredDirection> DirectionsOf(
    const google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>& files) {
  std::vector<StoredDirection> directions;
  int64_t first = 0;
  for (const proto::CorpusManifest::File& file : files) {
    auto direction = std::ranges::find(directions, file.direction(), &StoredDirection::name);
    if (direction == directions.end()) direction = directions.insert(direction, {file.direction()});
    direction->runs.push_back({first, file.pairs()});
    first += file.pairs();
  }
  return directions;
}

// A loss depends on the window, so validations with different windows are not compared.
void OpenDocuments(const std::filesystem::path& folder, const proto::CorpusManifest& manifest,
                   int window, Corpus& corpus) {
  const auto all_of = [](const Examples& examples) {
    return std::vector<StoredDirection>{{"documents", {{0, examples.size()}}}};
  };
  corpus.train = std::make_unique<Windows>(folder, manifest.train(), corpus.info, window);
  corpus.train_directions = all_of(*corpus.train);
  if (manifest.valid().empty()) return;
  corpus.valid = std::make_unique<Windows>(folder, manifest.valid(), corpus.info, window);
  corpus.valid_directions = all_of(*corpus.valid);
  corpus.valid_fingerprint = MixWords(corpus.valid_fingerprint, corpus.valid->LengthBound());
  corpus.valid_bytes = manifest.valid_bytes();
}

}  // namespace

Corpus OpenCorpus(const std::filesystem::path& folder, const proto::CorpusInfo* model, int window) {
  const proto::CorpusManifest manifest = ReadCorpusManifest(folder);
  const proto::CorpusInfo& stored = manifest.info();
  Corpus corpus{.info = stored, .spm_model = ReadCorpusSpm(folder, manifest)};
  for (const proto::CorpusManifest::File& listed : manifest.valid()) {
    corpus.valid_fingerprint = MixWords(corpus.valid_fingerprint, listed.checksum());
  }
  if (stored.documents()) {
    if (model != nullptr) corpus.info = DocumentsInModelsIds(stored, *model);
    OpenDocuments(folder, manifest, window, corpus);
    return corpus;
  }
  if (model != nullptr) {
    corpus.info = InModelsIds(stored, *model, Vocabulary(corpus.spm_model, folder).pieces());
  }
  corpus.train = OpenFiles(folder, manifest.train(), stored, corpus.info);
  if (manifest.valid_size() > 0) {
    corpus.valid = OpenFiles(folder, manifest.valid(), stored, corpus.info);
  }
  for (const proto::CorpusManifest::Reference& reference : manifest.references()) {
    corpus.valid_references[reference.pair()] = CleanText(reference.text());
  }
  corpus.train_directions = DirectionsOf(manifest.train());
  corpus.valid_directions = DirectionsOf(manifest.valid());
  return corpus;
}

}  // namespace deeppipe
