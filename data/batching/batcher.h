// Packs examples into the micro-batches of each step. Every rank runs this code and gets the same
// result, so tokens are never sent between ranks.
#pragma once

#include <cstdint>
#include <memory>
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
  // A mixture has a cursor for each corpus, and its own epoch is the earliest of theirs.
  std::vector<DataCursor> parts;
  double owed = 0;  // In one of those, the tokens by which the corpus is behind its share.
};

struct BatchShape {
  int tokens = 0;        // Capacity of a micro-batch, on each side.
  int microbatches = 0;  // Per step.
};

// Gives the steps of training, in an order that the seed and the epoch fix. A cursor holds for any
// shape.
class Batcher {
 public:
  virtual ~Batcher() = default;

  // The next step, valid until the next call. A step never crosses an epoch's end, so the last two
  // of an epoch may have fewer micro-batches, down to about half. None is empty.
  virtual std::span<const Microbatch> Next() = 0;
  // Where the next step starts.
  virtual DataCursor cursor() const = 0;
  // The same as one number, which is whole only at an epoch's start.
  virtual double epochs_done() const = 0;

  // For a mixture, the last step's tokens with a loss from each corpus.
  virtual std::span<const int64_t> tokens_by_part() const { return {}; }
  // The examples that are too long for a micro-batch.
  virtual int64_t skipped() const { return 0; }
  // The steps from the cursor until `epochs` epochs are done.
  virtual int64_t StepsUntil(int64_t epochs) const = 0;
};

// The one that suits the examples. Throws UserError if none of them fits.
std::unique_ptr<Batcher> MakeBatcher(const Examples& examples, BatchShape shape, uint64_t seed,
                                     const DataCursor& cursor);

// For the batchers. The first gives micro-batches with room for any bin, so that no step allocates.
std::vector<Microbatch> ReserveStep(const Examples& examples, BatchShape shape);
void Gather(const Examples& examples, const Bin& bin, Microbatch& microbatch);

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
