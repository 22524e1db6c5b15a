// Packs examples into the micro-batches of each step. Every rank runs this code and gets the same
// result, so tokens are never sent between ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/batching/microbatch.h"
#include "data/batching/packer.h"
#include "data/examples.h"

namespace deeppipe {

// Where a run stands in its data. Checkpoints store it.
struct DataCursor {
  int64_t epoch = 0;     // From 0: the number of whole epochs done.
  int64_t position = 0;  // Within the epoch.
};

struct BatchShape {
  int tokens = 0;        // Capacity of a micro-batch, on each side.
  int microbatches = 0;  // Per step.
};

// Training order: shuffled by the seed and the epoch. Pairs too long for a micro-batch are skipped.
// A step is a run of consecutive pairs of the shuffled order, so a cursor holds for any shape.
class Batcher {
 public:
  // Throws UserError if no pair fits.
  Batcher(const Examples& examples, BatchShape shape, uint64_t seed, DataCursor cursor);

  // The next step, valid until the next call. A step never crosses an epoch's end, so the last two
  // of an epoch may have fewer micro-batches, down to about half. None is empty.
  std::span<const Microbatch> Next();
  // Where the next step starts.
  DataCursor cursor() const;
  // The same as one number, which is whole only at an epoch's start.
  double epochs_done() const;

  int64_t skipped() const;
  // The steps from the cursor until `epochs` epochs are done. This packs those epochs' lengths.
  int64_t StepsUntil(int64_t epochs) const;

 private:
  void StartNextEpoch();
  int64_t StepsInEpoch(DataCursor start) const;

  const Examples* examples_;
  BatchShape shape_;
  uint64_t seed_;
  int64_t skipped_;
  int64_t epoch_;
  bool at_start_ = true;  // Of the epoch. The packer may already be past pairs that are too long.
  Packer packer_;
  std::vector<Bin> whole_;  // The one step that holds every pair, if there is one.
  std::vector<Microbatch> step_;
};

// One pass in the examples' own order, for validation and scoring. It also skips long pairs.
class OrderedBatcher {
 public:
  OrderedBatcher(const Examples& examples, BatchShape shape);

  // As Batcher::Next, and empty at the end.
  std::span<const Microbatch> Next();

 private:
  const Examples* examples_;
  Packer packer_;
  std::vector<Microbatch> step_;
};

}  // namespace deeppipe
