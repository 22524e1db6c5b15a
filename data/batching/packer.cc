#include "data/batching/packer.h"

#include <algorithm>
#include <utility>

namespace deeppipe {
namespace {

// Only the last pairs of each bin are traded, which bounds the work for large bins.
constexpr int kTradedPairs = 24;
// A gap on the side that limits the step costs this many gaps on the other.
constexpr int kTightSideWeight = 8;

ExampleLengths operator+(ExampleLengths a, ExampleLengths b) {
  return {.source = a.source + b.source, .target = a.target + b.target};
}

ExampleLengths operator-(ExampleLengths a, ExampleLengths b) {
  return {.source = a.source - b.source, .target = a.target - b.target};
}

void Put(const SizedPair& pair, Bin& bin) {
  bin.pairs.push_back(pair);
  bin.used = bin.used + pair.lengths;
}

SizedPair Take(int place, Bin& bin) {
  const SizedPair pair = std::exchange(bin.pairs[place], bin.pairs.back());
  bin.pairs.pop_back();
  bin.used = bin.used - pair.lengths;
  return pair;
}

int Count(const Bin& bin) { return static_cast<int>(bin.pairs.size()); }

// A place one past the bin's end stands for no pair, which turns a swap into a move.
ExampleLengths LengthsAt(int place, const Bin& bin) {
  return place < Count(bin) ? bin.pairs[place].lengths : ExampleLengths{};
}

// `to` gets the pair at `give` in `from`, and hands back the one at `take`.
void Exchange(Bin& from, int give, Bin& to, int take) {
  if (take < Count(to)) Put(Take(take, to), from);
  Put(Take(give, from), to);
}

int Overflow(ExampleLengths used, int capacity) {
  return std::max(used.source - capacity, 0) + std::max(used.target - capacity, 0);
}

// Local search for bins that do not overflow. It makes random moves and swaps that do no harm,
// and now and then one that does, to leave a dead end.
bool RemoveOverflow(std::vector<Bin>& bins, int capacity, int64_t pairs) {
  const int64_t trials = std::min<int64_t>(pairs * 200'000, 20'000'000);
  const int64_t patience = 100 + pairs * pairs;
  int64_t overflow = 0;
  for (const Bin& bin : bins) overflow += Overflow(bin.used, capacity);
  for (int64_t trial = 0, last_gain = 0; overflow > 0 && trial < trials; ++trial) {
    const uint64_t which = MixWords(0, trial);
    const uint64_t where = MixWords(1, trial);
    Bin& from = bins[static_cast<uint32_t>(which) % bins.size()];
    Bin& to = bins[(which >> 32) % bins.size()];
    if (&from == &to || from.pairs.empty()) continue;
    const int give = static_cast<int>(static_cast<uint32_t>(where) % Count(from));
    const int take = static_cast<int>((where >> 32) % (Count(to) + 1));
    const ExampleLengths moved = LengthsAt(give, from) - LengthsAt(take, to);
    const int change = Overflow(from.used - moved, capacity) + Overflow(to.used + moved, capacity) -
                       Overflow(from.used, capacity) - Overflow(to.used, capacity);
    if (change > 0 && trial - last_gain < patience) continue;
    if (change != 0) last_gain = trial;
    Exchange(from, give, to, take);
    overflow += change;
  }
  return overflow == 0;
}

}  // namespace

Packer::Packer(const Examples& examples, int capacity)
    : examples_(&examples), size_(examples.size()), capacity_(capacity) {
  // A swap holds one more pair for a moment.
  const int64_t most_pairs = std::min<int64_t>(capacity, size_) + 1;
  current_.pairs.reserve(most_pairs);
  ahead_.pairs.reserve(most_pairs);
  Peek();
}

void Packer::Seek(Shuffle order, int64_t position, std::optional<int64_t> end) {
  end_ = end.value_or(size_);
  order_ = order;
  position_ = std::clamp<int64_t>(position, 0, end_);
  ahead_.pairs.clear();
  ahead_.used = {};
  Peek();
}

const Bin& Packer::Next(bool look_ahead) {
  std::swap(current_, ahead_);
  ahead_.pairs.clear();
  ahead_.used = {};
  Fill(current_);
  if (look_ahead) {
    Fill(ahead_);
    while (Trade()) Fill(ahead_);
  }
  return current_;
}

void Packer::Peek() {
  for (; position_ < end_; ++position_) {
    next_.index = order_(position_);
    next_.lengths = examples_->Lengths(next_.index);
    if (Fits(next_.lengths, capacity_)) return;
  }
}

void Packer::Fill(Bin& bin) {
  while (position_ < end_ && Fits(bin.used + next_.lengths, capacity_)) {
    Put(next_, bin);
    ++position_;
    Peek();
  }
}

bool Packer::Trade() {
  const ExampleLengths both = current_.used + ahead_.used;
  const int source_weight = both.source > both.target ? kTightSideWeight : 1;
  const int target_weight = both.source > both.target ? 1 : kTightSideWeight;
  int best_gain = 0;
  int best_give = 0;
  int best_take = 0;
  for (int take = std::max(Count(current_) - kTradedPairs, 0); take <= Count(current_); ++take) {
    const ExampleLengths taken = LengthsAt(take, current_);
    for (int give = std::max(Count(ahead_) - kTradedPairs, 0); give < Count(ahead_); ++give) {
      const ExampleLengths moved = ahead_.pairs[give].lengths - taken;
      const ExampleLengths filled = current_.used + moved;
      const ExampleLengths left = ahead_.used - moved;
      // Without branches: whether a trade fits is unpredictable.
      const int fullest = std::max(std::max(filled.source, filled.target),  //
                                   std::max(left.source, left.target));
      const int gain = static_cast<int>(fullest <= capacity_) *
                       (moved.source * source_weight + moved.target * target_weight);
      if (gain > best_gain) {
        best_gain = gain;
        best_give = give;
        best_take = take;
      }
    }
  }
  if (best_gain > 0) Exchange(ahead_, best_give, current_, best_take);
  return best_gain > 0;
}

std::vector<Bin> PackWhole(const Examples& examples, int capacity, int bins) {
  Packer packer(examples, capacity);
  std::vector<Bin> packed;
  int64_t pairs = 0;
  int64_t source_room = int64_t{capacity} * bins;
  int64_t target_room = source_room;
  while (!packer.done()) {
    const Bin& bin = packer.Next(/*look_ahead=*/false);
    source_room -= bin.used.source;
    target_room -= bin.used.target;
    if (source_room < 0 || target_room < 0) return {};
    if (std::ssize(packed) < bins) {
      packed.push_back(bin);
      pairs += Count(bin);
    } else {
      for (const SizedPair& pair : bin.pairs) Put(pair, packed[pairs++ % bins]);
    }
  }
  if (!RemoveOverflow(packed, capacity, pairs)) return {};
  std::erase_if(packed, [](const Bin& bin) { return bin.pairs.empty(); });
  return packed;
}

}  // namespace deeppipe
