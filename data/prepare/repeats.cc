#include "data/prepare/repeats.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <string>

#include "data/batching/shuffle.h"

namespace deeppipe {
namespace {

uint64_t HashOf(const TextPair& pair) {
  const std::hash<std::string> hash;
  return MixWords(hash(pair.source), hash(pair.target));
}

}  // namespace

void RepeatCounter::HoldOut(const TextPair& pair) { ++held_out_[HashOf(pair)]; }

void RepeatCounter::Add(const TextPair& pair) {
  const uint64_t hash = HashOf(pair);
  if (const auto held = held_out_.extract(hash)) held_out_and_added_ += held.mapped();
  ++added_;
  if (hash > highest_) return;
  hashes_.insert(hash);
  if (hashes_.size() > most_hashes_)
    highest_ = hashes_.extract(std::prev(hashes_.end())).value() - 1;
}

int64_t RepeatCounter::Repeats() const {
  const double different =
      static_cast<double>(hashes_.size()) * 0x1p64 / static_cast<double>(highest_);
  return std::max<int64_t>(0, added_ - std::llround(different));
}

}  // namespace deeppipe
