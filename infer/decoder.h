// Runs beam searches through the pipeline. Each forward pass adds one token to every hypothesis.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "infer/search_batch.h"

namespace deeppipe {

// The constructor and Complete are collectives. Each micro-batch of the plan is a batch of
// searches.
class Decoder : private StageRunner {
 public:
  Decoder(Engine& engine, int32_t eos, const DecodingOptions& options);

  // What follows each prompt. The key-value cache grows to what these prompts need.
  std::vector<Completion> Complete(std::span<const Prompt> prompts);

 private:
  void ReserveCaches(std::span<const Prompt> prompts);
  void Pass();
  void Run(const Work& work) override;

  RankContext rank_;
  Stages& stages_;
  const proto::Plan& plan_;
  int64_t allowed_bytes_;
  int64_t spare_bytes_;  // Of those, what the model leaves.
  std::vector<std::unique_ptr<SearchBatch>> batches_;
  std::unique_ptr<Executor> executor_;
  std::vector<SearchBatch*> busy_;  // By micro-batch of this pass.
};

}  // namespace deeppipe
