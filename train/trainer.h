// Runs optimizer steps on one rank.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "data/batching/batcher.h"
#include "engine/engine.h"
#include "proto/checkpoint.pb.h"
#include "train/optimizer/optimizer.h"
#include "train/report/metrics.h"
#include "train/training_input.h"

namespace deeppipe {

// Each rank sets these to 0 or 1 once a step. They travel in the message that ends the step, which
// adds them up over the ranks.
struct ControlFlags {
  int stop = 0;
  int save = 0;
  int file_written = 0;  // The rank has written its file of the checkpoint that is being saved.
};

struct StepHooks {
  // This rank's flags are asked for as late as can be.
  FunctionRef<ControlFlags()> flags;
  // Runs when the gradients are whole and not yet applied.
  FunctionRef<void()> on_gradients;
};

// The constructor and Step are collectives.
class Trainer {
 public:
  // Starts at `progress`. The engine's weights and the optimizer's state must match that step.
  Trainer(Engine& engine, const TrainingInput& input, Optimizer& optimizer,
          proto::Progress progress);

  // Returns the same on every rank, but for `step_seconds`.
  const StepMetrics& Step(const StepHooks& hooks);

  const proto::Progress& progress() const { return progress_; }
  // The job began after this step.
  int64_t first_step() const { return first_step_; }
  // Where the run will end. With `train.epochs` it may be an estimate until the last step is next.
  int64_t total_steps() const { return total_steps_; }
  const Batcher& batcher() const { return *batcher_; }
  // Why this rank could not read the next step's examples, if it could not. It then asks to stop.
  const std::string& data_fault() const { return data_fault_; }
  // Of the last step: the sum of all ranks' flags, and each segment's squared gradient norm.
  const ControlFlags& flags() const { return flags_; }
  std::span<const double> squares() const;
  const Feed& last_feed() const { return *feeds_[progress_.step() % 2]; }
  // The first of its windows, as the feed has them, whose loss was not finite, or -1.
  int bad_microbatch() const { return bad_microbatch_; }
  const Executor& executor() const { return *executor_; }

 private:
  int64_t CountSteps() const;
  void Prefetch(int64_t step);
  void StoreCursor();
  void Report(const Feed& feed, const ControlFlags& flags);
  void Summarise(const Feed& feed);

  RankContext rank_;
  const Device& device_;
  Stages& stages_;
  const proto::Config& config_;
  const Mixture* mixture_;
  Mode mode_;
  double own_peak_flops_;
  Optimizer& optimizer_;
  proto::Progress progress_;
  std::unique_ptr<Batcher> batcher_;
  int64_t total_steps_ = 0;
  bool estimates_total_ = false;
  int64_t first_step_ = progress_.step();
  double first_epochs_ = 0;  // Done at `first_step_`.
  std::unique_ptr<Executor> executor_;
  // Step n reads feed n % 2, while the host packs the other.
  std::array<std::unique_ptr<Feed>, 2> feeds_;
  std::array<std::vector<int64_t>, 2> tokens_by_data_;  // Of each feed.
  std::vector<double> report_;
  StepMetrics metrics_;
  ControlFlags flags_;
  double peak_flops_ = 0;  // Of all ranks.
  int bad_microbatch_ = -1;
  std::string data_fault_;
};

}  // namespace deeppipe
