// Decides which pairs share a micro-batch, from their lengths alone.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/batching/shuffle.h"
#include "data/examples.h"

namespace deeppipe {

struct SizedPair {
  int64_t index = 0;
  ExampleLengths lengths;
};

// The pairs of one micro-batch.
struct Bin {
  std::vector<SizedPair> pairs;
  ExampleLengths used;
};

inline bool Fits(ExampleLengths lengths, int capacity) {
  return lengths.source <= capacity && lengths.target <= capacity;
}

// Cuts an order of the examples into bins, leaving out pairs that are longer than a bin.
class Packer {
 public:
  Packer(const Examples& examples, int capacity);

  // It will pack from `position` to `end`, or else to the order's end.
  void Seek(Shuffle order, int64_t position, std::optional<int64_t> end = {});

  // The next bin, valid until the next call. With `look_ahead` it trades pairs with the bin after
  // it to fill up. Without, the bins so far hold exactly the pairs before position().
  const Bin& Next(bool look_ahead);

  bool done() const { return position_ == end_ && ahead_.pairs.empty(); }
  int64_t position() const { return position_; }
  const Shuffle& order() const { return order_; }

 private:
  // Moves to the first pair from position_ on that is not too long.
  void Peek();
  void Fill(Bin& bin);
  // Makes the move or swap between the two bins that best fills the current one, if any helps.
  bool Trade();

  const Examples* examples_;
  int64_t size_;
  int64_t end_ = size_;
  int capacity_;
  Shuffle order_;
  int64_t position_ = 0;
  SizedPair next_;  // The pair at position_.
  Bin current_;
  Bin ahead_;
};

// All pairs that are not too long, in at most `bins` bins; empty if no such packing is found.
std::vector<Bin> PackWhole(const Examples& examples, int capacity, int bins);

}  // namespace deeppipe
