// Examples that are held in memory.
#pragma once

#include <utility>
#include <vector>

#include "data/examples.h"

namespace deeppipe {

class StoredExamples : public Examples {
 public:
  void Add(Example example) { examples_.push_back(std::move(example)); }

  int64_t size() const override { return std::ssize(examples_); }

  ExampleLengths Lengths(int64_t index) const override {
    return {.source = static_cast<int>(examples_[index].source.size()),
            .target = static_cast<int>(examples_[index].target.size())};
  }

  void AppendTo(int64_t index, Example& example) const override {
    example.Append(examples_[index]);
  }

 private:
  std::vector<Example> examples_;
};

}  // namespace deeppipe
