// Packs whole sentence pairs, or whole windows with prompts, into the steps of training.
#pragma once

#include "data/batching/batcher.h"

namespace deeppipe {

// A step is a run of consecutive pairs of a shuffled order. Pairs that are too long for a
// micro-batch are skipped.
class PairBatcher final : public Batcher {
 public:
  // Throws UserError if no pair fits.
  PairBatcher(const Examples& examples, BatchShape shape, uint64_t seed, const DataCursor& cursor);

  std::span<const Microbatch> Next() override;
  DataCursor cursor() const override;
  double epochs_done() const override;
  int64_t skipped() const override { return skipped_; }
  // This packs those epochs' lengths.
  int64_t StepsUntil(int64_t epochs) const override;

 private:
  void StartNextEpoch();
  int64_t StepsInEpoch(const DataCursor& start) const;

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

}  // namespace deeppipe
