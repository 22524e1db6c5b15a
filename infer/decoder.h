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

  // The tokens that follow each prompt, without the end of sentence.
  std::vector<std::vector<int32_t>> Complete(std::span<const Prompt> prompts);

 private:
  void Pass();
  void Run(const Work& work) override;
  std::span<std::byte> TiedGradient(int /*use*/) override { return {}; }

  RankContext rank_;
  Stages& stages_;
  const proto::Plan& plan_;
  std::vector<std::unique_ptr<SearchBatch>> batches_;
  std::unique_ptr<Executor> executor_;
  std::vector<SearchBatch*> busy_;  // By micro-batch of this pass.
};

}  // namespace deeppipe
