// Fills the steps of training from several corpora, each of which keeps its own order.
#pragma once

#include "data/batching/batcher.h"
#include "data/mixture.h"

namespace deeppipe {

// A draw is a window's worth of documents, or a micro-batch of sentences. Each comes from the
// corpus that is furthest behind its share, so no corpus is ever off by more than about one draw.
class MixtureBatcher final : public Batcher {
 public:
  MixtureBatcher(const Mixture& mixture, BatchShape shape, uint64_t seed, const DataCursor& cursor);

  // Every step is whole, since the corpora's epochs do not end together.
  std::span<const Microbatch> Next() override;
  DataCursor cursor() const override;
  double epochs_done() const override;
  std::span<const int64_t> tokens_by_part() const override { return tokens_by_part_; }
  int64_t skipped() const override;
  // A mixture's length is given only in steps.
  int64_t StepsUntil(int64_t epochs) const override;

  // About how many epochs of each corpus will be done after that many more steps.
  std::vector<double> EpochsAfter(int64_t steps) const;

 private:
  struct Source {
    const Mixture::Part* part;
    std::unique_ptr<Batcher> batcher;
    double owed = 0;
  };
  void Draw(Microbatch& microbatch);

  BatchShape shape_;
  int draw_tokens_;
  std::vector<Source> sources_;
  std::vector<int64_t> tokens_by_part_;
  std::vector<Microbatch> step_;
};

}  // namespace deeppipe
