// Lays a model out over a job's ranks. On each rank it owns the device, the plan and the stages.
#pragma once

#include <filesystem>
#include <memory>

#include "data/corpus.h"
#include "engine/device.h"
#include "engine/planning/job_plan.h"
#include "engine/rank_context.h"
#include "engine/stages.h"
#include "proto/corpus.pb.h"

namespace deeppipe {

struct EngineOptions {
  Purpose purpose = Purpose::kTraining;
  bool time_operations = false;        // Makes the back end a TimedBackend.
  std::filesystem::path cluster_file;  // Without one, the plan goes by typical costs.
  int longest_validated = 0;           // As Job has it.
  const Corpus* corpus = nullptr;      // Without one, the plan goes by short sentences.
  Range skipped_layers;                // As ModelSpec has them, and only for inference.
};

// Code that runs the model takes from the engine the few things that it needs, as it is built.
class Engine {
 public:
  // A collective. The coordinator plans, and every rank allocates its stages, with zero weights.
  // Bad input throws SharedError. The config and the corpus must outlive the engine.
  Engine(World& world, const proto::Config& config, const proto::CorpusInfo& corpus,
         const EngineOptions& options);

  const ModelSpec& spec() const { return spec_; }
  Purpose purpose() const { return purpose_; }
  const Device& device() const { return device_; }
  const JobPlan& job() const { return job_; }
  // A forward-only plan on the same stages as the job's.
  const proto::Plan& forward_plan() const { return forward_plan_; }
  // The operations that this rank's device can do in a second. It is known only for training.
  double peak_flops() const { return peak_flops_; }
  // On the coordinator, what to tell the user if another split of the step would be far faster.
  const std::string& advice() const { return advice_; }
  // What this rank may still allocate beside the plan's memory.
  int64_t SpareBytes() const;
  // What the plan counts on this rank for the weights, their gradients and the optimizer.
  int64_t StateBytes() const;

  RankContext rank() { return {world_, place_, *device_.backend, *device_.transport}; }
  Stages& stages() { return *stages_; }

  // A collective, which allocates the plan's slots.
  std::unique_ptr<Executor> MakeExecutor(const proto::Plan& plan,
                                         ExecutorOptions::ParameterMemory parameter_memory = {});
  std::unique_ptr<Feed> MakeFeed(const ModelSpec& spec);

  // The model as evaluation runs it. That is as above, but for a larger capacity if one is needed.
  struct Evaluation {
    const ModelSpec& spec;
    const proto::Plan& plan;
    Stages& stages;
  };
  Evaluation evaluation() {
    return {evaluation_spec_, evaluation_plan_, roomier_stages_ ? *roomier_stages_ : *stages_};
  }

 private:
  Resources ResourcesOfRanks() const;
  void MakePlans(const EngineOptions& options);

  World& world_;
  const proto::Config& config_;
  const proto::CorpusInfo& corpus_;
  Purpose purpose_;
  RankPlace place_;
  Device device_;
  ModelSpec spec_;
  ModelSpec evaluation_spec_;
  double peak_flops_ = 0;
  JobPlan job_;
  std::string advice_;
  proto::Plan forward_plan_;
  proto::Plan evaluation_plan_;
  std::unique_ptr<Stages> stages_;
  std::unique_ptr<Stages> roomier_stages_;  // Null unless evaluation has a larger capacity.
};

}  // namespace deeppipe
