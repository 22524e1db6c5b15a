#include "data/corpus.h"

#include <algorithm>
#include <vector>

#include "data/corpus_file.h"
#include "data/corpus_folder.h"

namespace deeppipe {
namespace {

// Files are checked whole, on opening, until this many pairs have been. That finds any damage to a
// small corpus before step 1, and does not hold up the start on a large one.
constexpr int64_t kPairsCheckedOnOpening = 1'000'000;

class FileExamples : public Examples {
 public:
  FileExamples(const std::filesystem::path& folder,
               const google::protobuf::RepeatedPtrField<proto::CorpusManifest::File>& files,
               int vocab_size) {
    for (const proto::CorpusManifest::File& listed : files) {
      const MappedCorpusFile& file = files_.emplace_back(folder, listed, vocab_size);
      if (size_ < kPairsCheckedOnOpening) file.CheckPairs();
      starts_.push_back(size_);
      size_ += file.size();
      longest_ = std::max(longest_, file.LengthBound());
    }
  }

  int64_t size() const override { return size_; }
  int LengthBound() const override { return longest_; }

  ExampleLengths Lengths(int64_t index) const override {
    const size_t file = FileOf(index);
    return files_[file].Lengths(index - starts_[file]);
  }

  void AppendTo(int64_t index, Example& example) const override {
    const size_t file = FileOf(index);
    files_[file].AppendTo(index - starts_[file], example);
  }

 private:
  size_t FileOf(int64_t index) const {
    return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  }

  std::vector<MappedCorpusFile> files_;
  std::vector<int64_t> starts_;
  int64_t size_ = 0;
  int longest_ = 0;
};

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

}  // namespace

Corpus OpenCorpus(const std::filesystem::path& folder) {
  const proto::CorpusManifest manifest = ReadCorpusManifest(folder);
  const int vocab_size = manifest.info().vocab_size();
  Corpus corpus{.info = manifest.info(), .spm_model = ReadCorpusSpm(folder, manifest)};
  corpus.train = std::make_unique<FileExamples>(folder, manifest.train(), vocab_size);
  if (manifest.valid_size() > 0) {
    corpus.valid = std::make_unique<FileExamples>(folder, manifest.valid(), vocab_size);
  }
  corpus.train_directions = DirectionsOf(manifest.train());
  corpus.valid_directions = DirectionsOf(manifest.valid());
  return corpus;
}

}  // namespace deeppipe
