// Several corpora as one. As examples they follow one another, and training draws on each by its
// share of the tokens that have a loss.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/examples.h"

namespace deeppipe {

class JoinedExamples : public Examples {
 public:
  void Join(std::unique_ptr<Examples> examples);

  int64_t size() const override { return starts_.back(); }
  ExampleLengths Lengths(int64_t index) const override;
  void AppendTo(int64_t index, Example& example) const override;
  int LengthBound() const override { return longest_; }

 private:
  size_t OwnerOf(int64_t index) const;

  std::vector<std::unique_ptr<Examples>> joined_;
  std::vector<int64_t> starts_ = {0};  // Of each, and then the size.
  int longest_ = 0;
};

class Mixture final : public JoinedExamples {
 public:
  struct Part {
    const Examples* examples = nullptr;
    std::string name;
    uint64_t fingerprint = 0;
    double tokens = 0;  // In an epoch. For sentences, it is estimated from a sample.
    double share = 0;
  };

  void Add(std::unique_ptr<Examples> examples, std::string name, uint64_t fingerprint);
  // There is one weight for each part, and not all are 0. With none, the parts' sizes stand in.
  void SetWeights(std::span<const double> weights);

  const std::vector<Part>& parts() const { return parts_; }

 private:
  std::vector<Part> parts_;
};

struct SharedExamples {
  const Examples* examples;
  double share;
};
// The parts of a mixture that training draws on, or else all of the examples.
std::vector<SharedExamples> SharesOf(const Examples& examples);

}  // namespace deeppipe
