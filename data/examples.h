// The interface through which sentence pairs are read as token ids, wherever they are stored.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace deeppipe {

// Each side ends with the end of sentence, and the source starts with the target language's tag if
// the corpus has tags. In a one-language corpus the source is empty.
struct Example {
  std::vector<int32_t> source;
  std::vector<int32_t> target;
  // For each target, the token that a decoder reads first. Without these, that is the end of
  // sentence.
  std::vector<int32_t> openers;
  // The places in `target`, in order, of the tokens that have no loss, such as a prompt's.
  std::vector<int32_t> unscored;

  int64_t scored() const { return std::ssize(target) - std::ssize(unscored); }

  void Append(const Example& other) {
    for (const int32_t place : other.unscored)
      unscored.push_back(place + static_cast<int32_t>(target.size()));
    source.insert(source.end(), other.source.begin(), other.source.end());
    target.insert(target.end(), other.target.begin(), other.target.end());
    openers.insert(openers.end(), other.openers.begin(), other.openers.end());
  }

  void Clear() {
    source.clear();
    target.clear();
    openers.clear();
    unscored.clear();
  }
};

struct ExampleLengths {
  int source = 0;
  int target = 0;
};

class Examples {
 public:
  virtual ~Examples() = default;
  virtual int64_t size() const = 0;
  virtual ExampleLengths Lengths(int64_t index) const = 0;
  // Appends the two sides to `example`.
  virtual void AppendTo(int64_t index, Example& example) const = 0;
  // No side is longer than this. A tight bound spares the batchers a pass over all lengths.
  virtual int LengthBound() const { return std::numeric_limits<int>::max(); }
};

}  // namespace deeppipe
