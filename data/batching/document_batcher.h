// Fills the steps of training with the windows of documents.
#pragma once

#include "data/batching/batcher.h"
#include "data/documents/windows.h"

namespace deeppipe {

// An epoch is the rows of the windows, shuffled and laid end to end, and each micro-batch takes the
// next tokens of that. So a cursor's position counts tokens.
class DocumentBatcher final : public Batcher {
 public:
  DocumentBatcher(const Windows& windows, BatchShape shape, uint64_t seed,
                  const DataCursor& cursor);

  std::span<const Microbatch> Next() override;
  DataCursor cursor() const override { return cursor_; }
  double epochs_done() const override;
  int64_t StepsUntil(int64_t epochs) const override;

 private:
  int64_t StepTokens() const { return int64_t{shape_.tokens} * shape_.microbatches; }
  int64_t NextStepTokens() const;
  // Takes the tokens from the cursor up to `end`.
  void Fill(int64_t end, Microbatch& microbatch);

  const Windows& windows_;
  BatchShape shape_;
  uint64_t seed_;
  DataCursor cursor_;
  std::vector<Bin> whole_;  // The one step that holds every window uncut, if there is one.
  std::vector<Microbatch> step_;
};

}  // namespace deeppipe
