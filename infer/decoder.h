// Runs beam searches through the pipeline. Each forward pass adds one token to every hypothesis.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "infer/search_batch.h"
#include "parallel/conveyor.h"

namespace deeppipe {

// What a decoder may use of the job that it runs in.
struct DecoderRoom {
  Engine& engine;
  int batches = 1;  // The most to have in the pipeline. It has fewer if their caches do not fit.
  int64_t spare_bytes = 0;               // For those caches, and their messages.
  bool one_is_planned = false;           // Whether the plan has already counted one batch.
  std::function<bool()> stop_requested;  // If set, it is polled after each pass.
};

// The constructor and Complete are collectives. Each micro-batch in the pipeline is a batch of
// searches, and starts its next pass as soon as it has ended one.
class Decoder : private StageRunner {
 public:
  Decoder(DecoderRoom room, int32_t eos, const BatchOptions& options);

  // What follows each prompt. The key-value cache grows to what these prompts need. It throws
  // EvaluationStopped if a stop is requested.
  std::vector<SearchResult> Complete(std::span<const Prompt> prompts);

 private:
  void ReserveCaches(std::span<const Prompt> prompts);
  std::vector<std::span<const SearchOrder>> Lots(std::span<const SearchOrder> orders) const;
  void Search(std::span<const std::span<const SearchOrder>> lots);
  void Run(const Work& work) override;

  DecoderRoom room_;
  RankContext rank_;
  Stages& stages_;
  const proto::Plan& plan_;
  std::vector<std::unique_ptr<SearchBatch>> batches_;
};

}  // namespace deeppipe
