#include "data/wrong_sources.h"

#include "data/batching/packer.h"
#include "data/batching/shuffle.h"

namespace deeppipe {

WrongSources::WrongSources(const Examples& examples, int capacity) : examples_(examples) {
  for (int64_t index = 0; index < examples.size(); ++index) {
    if (Fits(examples.Lengths(index), capacity)) pairs_.push_back({.target_from = index});
  }
  if (pairs_.size() < 2) pairs_.clear();
  // One cycle through all pairs leaves none its own source. It is shuffled, because neighbours in
  // a corpus are often about the same thing.
  const int64_t count = std::ssize(pairs_);
  const Shuffle cycle(count, /*key=*/0);
  for (int64_t place = 0; place < count; ++place) {
    pairs_[cycle(place)].source_from = pairs_[cycle((place + 1) % count)].target_from;
  }
}

ExampleLengths WrongSources::Lengths(int64_t index) const {
  return {.source = examples_.Lengths(pairs_[index].source_from).source,
          .target = examples_.Lengths(pairs_[index].target_from).target};
}

void WrongSources::AppendTo(int64_t index, Example& example) const {
  const size_t target_size = example.target.size();
  examples_.AppendTo(pairs_[index].source_from, example);
  example.target.resize(target_size);
  const size_t source_size = example.source.size();
  examples_.AppendTo(pairs_[index].target_from, example);
  example.source.resize(source_size);
}

}  // namespace deeppipe
