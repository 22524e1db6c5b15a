// Gives each target the source of another pair, to measure how much a translator relies on its
// source.
#pragma once

#include <vector>

#include "data/examples.h"

namespace deeppipe {

// The pairs of `examples` that fit `capacity`, in order, each with the source of another of them.
// Which other is the same in every run. It is empty if fewer than two pairs fit.
class WrongSources : public Examples {
 public:
  WrongSources(const Examples& examples, int capacity);

  int64_t size() const override { return std::ssize(pairs_); }
  ExampleLengths Lengths(int64_t index) const override;
  void AppendTo(int64_t index, Example& example) const override;

 private:
  struct Pair {
    int64_t source_from = 0;
    int64_t target_from = 0;
  };

  const Examples& examples_;
  std::vector<Pair> pairs_;
};

}  // namespace deeppipe
