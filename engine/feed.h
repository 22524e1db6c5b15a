// Holds one step's micro-batches in host memory, in the form that the model reads, and receives
// their losses.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/batching/batcher.h"
#include "data/batching/microbatch.h"
#include "engine/place.h"
#include "model/description.h"
#include "model/pass/batch.h"
#include "model/spec/spec.h"
#include "runtime/backend.h"

namespace deeppipe {

struct FeedOptions {
  int windows = 0;  // The most in a step, over all replicas.
  Replica replica;
  uint64_t seed = 0;
  int32_t eos = 0;   // Starts the decoder's input.
  int32_t mask = 0;  // Hides a token from an encoder-only model.
};

// Loss sums in nats.
struct Losses {
  double loss = 0;
  double nll = 0;
  int64_t tokens = 0;
};

// It calls what a batcher packs a window, although that may be several windows of documents, or
// sentences. A window is one micro-batch, or is cut into slices that each are one. All numbers here
// are those of this replica.
class Feed {
 public:
  Feed(const ModelSpec& spec, const FeedOptions& options, Backend& backend);

  // Takes the windows of all replicas. The back end must be done with the previous ones.
  void Pack(std::span<const Microbatch> windows, int64_t step);

  // The most that Pack takes.
  BatchShape shape() const { return {spec_.window_rows(), options_.windows}; }
  int windows() const { return windows_; }
  // By micro-batch, whether it has tokens. A short window leaves its last slices without any.
  const std::vector<bool>& present() const { return present_; }
  // Over all replicas, without padding. The targets are those that have a loss.
  int64_t source_tokens() const { return source_tokens_; }
  int64_t target_tokens() const { return target_tokens_; }
  double flops() const { return flops_; }

  // The host's copy, whose memory starts at its header.
  const Batch& batch(int microbatch) const { return batches_[microbatch]; }
  // Where the head's losses for each row are to be downloaded.
  float* row_losses(int microbatch) const;
  Losses SumLosses(int window, RowSpan rows) const;

 private:
  int TargetsIn(const Microbatch& microbatch) const;
  void PackOne(const Microbatch& window, int64_t step, Batch& batch) const;
  void PackDecoder(const Microbatch& window, int used, const Batch& batch) const;
  void HideTokens(int64_t step, Batch& batch) const;

  const ModelSpec& spec_;
  ModelDescription model_;
  FeedOptions options_;
  const Backend& backend_;
  Buffer memory_;
  Buffer losses_;
  std::vector<Batch> batches_;
  std::vector<bool> present_;
  int windows_ = 0;
  int64_t source_tokens_ = 0;
  int64_t target_tokens_ = 0;
  double flops_ = 0;
};

}  // namespace deeppipe
