// Gives each target the source of another pair, to measure how much a translator relies on its
// source.
#pragma once

#include <vector>

#include "data/examples.h"

namespace deeppipe {

// The pairs of `examples`, in order, each with the source of another. Which other is the same in
// every run. It is empty if there are fewer than two pairs.
class WrongSources : public Examples {
 public:
  explicit WrongSources(const Examples& examples);

  int64_t size() const override { return std::ssize(sources_); }
  ExampleLengths Lengths(int64_t index) const override;
  void AppendTo(int64_t index, Example& example) const override;

 private:
  const Examples& examples_;
  std::vector<int64_t> sources_;  // By target.
};

}  // namespace deeppipe
