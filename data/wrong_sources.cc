#include "data/wrong_sources.h"

#include "data/batching/shuffle.h"

namespace deeppipe {

WrongSources::WrongSources(const Examples& examples)
    : examples_(examples), sources_(examples.size() < 2 ? 0 : examples.size()) {
  // One cycle through all pairs leaves none its own source. It is shuffled, because neighbours in
  // a corpus are often about the same thing.
  const int64_t count = std::ssize(sources_);
  const Shuffle cycle(count, /*key=*/0);
  for (int64_t place = 0; place < count; ++place)
    sources_[cycle(place)] = cycle((place + 1) % count);
}

ExampleLengths WrongSources::Lengths(int64_t index) const {
  return {.source = examples_.Lengths(sources_[index]).source,
          .target = examples_.Lengths(index).target};
}

void WrongSources::AppendTo(int64_t index, Example& example) const {
  const size_t target_size = example.target.size();
  examples_.AppendTo(sources_[index], example);
  example.target.resize(target_size);
  const size_t source_size = example.source.size();
  examples_.AppendTo(index, example);
  example.source.resize(source_size);
}

}  // namespace deeppipe
