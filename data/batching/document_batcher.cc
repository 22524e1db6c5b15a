#include "data/batching/document_batcher.h"

#include <algorithm>

#include "runtime/tensor.h"

namespace deeppipe {

DocumentBatcher::DocumentBatcher(const Windows& windows, BatchShape shape, uint64_t seed,
                                 const DataCursor& cursor)
    : windows_(windows), shape_(shape), seed_(seed), cursor_(cursor), step_(shape.microbatches) {
  if (cursor_.position >= windows.tokens()) cursor_ = {.epoch = cursor.epoch + 1};
  if (windows.tokens() <= StepTokens() && windows.LengthBound() <= shape.tokens) {
    whole_ = PackWhole(windows, shape.tokens, shape.microbatches);
  }
}

// A tiny step would move the weights as far as any other, on the evidence of a few tokens. So the
// epoch's last two steps may share what is left, in whole micro-batches if they can.
int64_t DocumentBatcher::NextStepTokens() const {
  const int64_t left = windows_.tokens() - cursor_.position;
  if (left <= StepTokens() || 2 * left >= 3 * StepTokens()) return std::min(left, StepTokens());
  const int64_t half = CeilDiv(left, 2);
  return half < shape_.tokens ? half : half / shape_.tokens * shape_.tokens;
}

// The one row that may be short stays last, so that a position says which row it is in.
void DocumentBatcher::Fill(int64_t end, Microbatch& microbatch) {
  const int length = windows_.length();
  const int64_t full_rows = windows_.tokens() / length;
  const Shuffle order(full_rows, MixWords(MixWords(0, seed_), cursor_.epoch));
  microbatch.tokens.Clear();
  microbatch.lengths.clear();
  while (cursor_.position < end) {
    const int64_t place = cursor_.position / length;
    const int64_t offset = cursor_.position % length;
    const int64_t count = std::min(length - offset, end - cursor_.position);
    windows_.AppendRow(place < full_rows ? order(place) : place, {offset, count}, microbatch);
    cursor_.position += count;
  }
}

std::span<const Microbatch> DocumentBatcher::Next() {
  size_t count = 0;
  if (cursor_.position == 0 && !whole_.empty()) {
    for (const Bin& bin : whole_) Gather(windows_, bin, step_[count++]);
    cursor_.position = windows_.tokens();
  }
  for (const int64_t end = cursor_.position + NextStepTokens(); cursor_.position < end;) {
    Fill(std::min(end, cursor_.position + shape_.tokens), step_[count++]);
  }
  if (cursor_.position == windows_.tokens()) cursor_ = {.epoch = cursor_.epoch + 1};
  return std::span(step_).first(count);
}

double DocumentBatcher::epochs_done() const {
  return static_cast<double>(cursor_.epoch) +
         static_cast<double>(cursor_.position) / static_cast<double>(windows_.tokens());
}

int64_t DocumentBatcher::StepsUntil(int64_t epochs) const {
  if (epochs <= cursor_.epoch) return 0;
  return CeilDiv(windows_.tokens() - cursor_.position, StepTokens()) +
         (epochs - cursor_.epoch - 1) * CeilDiv(windows_.tokens(), StepTokens());
}

}  // namespace deeppipe
