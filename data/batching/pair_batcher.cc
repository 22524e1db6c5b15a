#include "data/batching/pair_batcher.h"

#include <algorithm>
#include <optional>

#include "data/prepare/ordered_map.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

int64_t CountTooLong(const Examples& examples, int capacity) {
  if (examples.LengthBound() <= capacity) return 0;
  int64_t count = 0;
  for (int64_t i = 0, size = examples.size(); i < size; ++i) {
    if (!Fits(examples.Lengths(i), capacity)) ++count;
  }
  return count;
}

Shuffle EpochOrder(const Examples& examples, uint64_t seed, int64_t epoch) {
  return {examples.size(), MixWords(MixWords(0, seed), epoch)};
}

// Gives each bin of the next step to `take`, with its number, and returns how many there are. It
// may start again from the first.
template <typename Take>
size_t PackStep(Packer& packer, int64_t pairs, size_t most_bins, Take take) {
  const auto pack = [&] {
    size_t count = 0;
    for (; count < most_bins && !packer.done(); ++count) {
      take(packer.Next(/*look_ahead=*/count + 1 < most_bins), count);
    }
    return count;
  };
  const int64_t start = packer.position();
  size_t count = pack();
  if (packer.done() || 2 * (pairs - packer.position()) >= packer.position() - start) return count;
  // A tiny step would move the weights as far as any other, on the evidence of a few pairs. So the
  // epoch's last two steps get half of what is left each.
  packer.Seek(packer.order(), start, start + (pairs - start + 1) / 2);
  count = pack();
  packer.Seek(packer.order(), packer.position());
  return count;
}

}  // namespace

PairBatcher::PairBatcher(const Examples& examples, BatchShape shape, uint64_t seed,
                         const DataCursor& cursor)
    : examples_(&examples),
      shape_(shape),
      seed_(seed),
      skipped_(CountTooLong(examples, shape.tokens)),
      epoch_(cursor.epoch),
      packer_(examples, shape.tokens),
      whole_(PackWhole(examples, shape.tokens, shape.microbatches)),
      step_(ReserveStep(examples, shape)) {
  if (skipped_ == examples.size()) {
    throw UserError(
        "none of the {} training pairs fits in a micro-batch of {} tokens; raise "
        "train.microbatch_tokens",
        examples.size(), shape.tokens);
  }
  packer_.Seek(EpochOrder(examples, seed, epoch_), cursor.position);
  at_start_ = cursor.position == 0;
  if (packer_.done()) StartNextEpoch();
}

std::span<const Microbatch> PairBatcher::Next() {
  size_t count = 0;
  const bool whole = at_start_ && !whole_.empty();
  if (whole) {
    for (const Bin& bin : whole_) Gather(*examples_, bin, step_[count++]);
  } else {
    count = PackStep(packer_, examples_->size(), step_.size(), [&](const Bin& bin, size_t number) {
      Gather(*examples_, bin, step_[number]);
    });
  }
  at_start_ = false;
  if (whole || packer_.done()) StartNextEpoch();
  return std::span(step_).first(count);
}

void PairBatcher::StartNextEpoch() {
  packer_.Seek(EpochOrder(*examples_, seed_, ++epoch_), 0);
  at_start_ = true;
}

DataCursor PairBatcher::cursor() const {
  return {.epoch = epoch_, .position = at_start_ ? 0 : packer_.position()};
}

double PairBatcher::epochs_done() const {
  return static_cast<double>(epoch_) +
         static_cast<double>(cursor().position) / static_cast<double>(examples_->size());
}

int64_t PairBatcher::StepsInEpoch(const DataCursor& start) const {
  Packer packer(*examples_, shape_.tokens);
  packer.Seek(EpochOrder(*examples_, seed_, start.epoch), start.position);
  int64_t steps = 0;
  for (; !packer.done(); ++steps) {
    PackStep(packer, examples_->size(), step_.size(), [](const Bin& /*bin*/, size_t /*number*/) {});
  }
  return steps;
}

int64_t PairBatcher::StepsUntil(int64_t epochs) const {
  if (epochs <= epoch_) return 0;
  if (!whole_.empty()) return (at_start_ ? 1 : StepsInEpoch(cursor())) + epochs - epoch_ - 1;
  int64_t steps = 0;
  DataCursor next = cursor();
  OrderedMap(
      [&]() -> std::optional<DataCursor> {
        if (next.epoch == epochs) return std::nullopt;
        return std::exchange(next, {.epoch = next.epoch + 1});
      },
      [this](const DataCursor& start) { return StepsInEpoch(start); },
      [&](int64_t in_epoch) { steps += in_epoch; });
  return steps;
}

}  // namespace deeppipe
