// The sections of the model that one rank holds, which the executor runs as pipeline stages.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "engine/feed.h"
#include "engine/weights.h"
#include "model/section.h"
#include "parallel/executor.h"

namespace deeppipe {

// What one run of a plan computes on. The head's losses go back into the feed.
struct StageInput {
  const Feed& feed;
  Mode mode = Mode::kEvaluate;
  Observer* observer = nullptr;
};

class Stages {
 public:
  struct Options {
    int rank = 0;  // In the pipeline.
    bool training = true;
    // Stages of the same model and layout at another capacity, whose weights these will use.
    const Stages* lender = nullptr;
    Replica replica;
  };
  // Allocates the scratch memory, and the weights unless it borrows them.
  Stages(const ModelSpec& spec, const proto::Plan& plan, const Options& options, Backend& backend,
         Transport& transport);

  // What an activation slot holds beside its units' bytes.
  static int64_t SlotOverheadBytes(const ModelSpec& spec);

  Weights& weights() { return *weights_; }
  // Whether this rank has the last stage, which finds the losses.
  bool has_losses() const { return has_losses_; }
  // Its slices of the vocabulary head, in order.
  const std::vector<int>& slices() const { return slices_; }
  // Whether one of this rank's stages has the layer.
  bool Holds(LayerId layer) const;

  void Run(const Work& work, const StageInput& input);
  // Runs an F of a forward-only plan on a batch that is already on the back end.
  void Decode(const Work& work, const Batch& batch, const Decoding& decoding);

 private:
  struct Stage {
    Range units;
    std::unique_ptr<Section> section;
    Buffer window;  // What the slices of a window share.
  };

  void Build(const proto::Plan& plan, const Options& options);
  void Compute(const Stage& stage, const Work& work, const StageInput& input);
  void PassFlow(const Work& work, FunctionRef<void()> compute);

  const ModelSpec& spec_;
  Backend& backend_;
  Transport& transport_;
  std::map<int, Stage> stages_;  // By number in the plan.
  bool has_losses_ = false;
  std::vector<int> slices_;
  std::shared_ptr<Weights> weights_;
  Buffer scratch_memory_;
  Scratch scratch_;
  // By micro-batch, the settled front of the flow, as this rank's latest F has kept it.
  std::map<int, const std::byte*> settled_;
  Buffer evaluation_slot_;  // A forward-only plan has no activation slots.
};

// Lets an executor run the stages on one input.
class FeedRunner : public StageRunner {
 public:
  FeedRunner(Stages& stages, const StageInput& input) : stages_(stages), input_(input) {}

  void Run(const Work& work) override { stages_.Run(work, input_); }

 private:
  Stages& stages_;
  StageInput input_;
};

// The units of each stage of a plan.
std::vector<Range> UnitsOfStages(const proto::Plan& plan);

}  // namespace deeppipe
