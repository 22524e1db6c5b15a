// Times each kind of unit, by running a shallow model through the stages that training uses.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "data/batching/batcher.h"
#include "engine/stages.h"
#include "proto/cluster.pb.h"

namespace deeppipe {

struct UnitTimes {
  proto::Costs costs;
  std::vector<double> rounds;  // The seconds of each. Every timer's n-th round does the same work.
};

class UnitTimer {
 public:
  // Builds the model of `config`, and runs a round to warm it up.
  UnitTimer(const proto::Config& config, const Examples& examples, Backend& backend);

  // Times more rounds, until about `seconds` have passed.
  UnitTimes Measure(double seconds);

 private:
  // The readings of one quantity.
  using Series = std::vector<double>;
  struct StageSeries {
    std::array<Series, proto::Action::BW + 1> by_kind;
    Series recomputed;
  };

  void Round(bool with_recomputation);
  void Run(Mode mode);
  void Update();
  double Timed(FunctionRef<void()> work);
  proto::PassSeconds PerUnit(int stage, double copy_seconds_per_byte) const;

  const ModelSpec spec_;
  const bool recomputes_;
  Backend& backend_;
  std::unique_ptr<Transport> transport_;
  std::array<proto::Plan, 2> plans_;  // By mode: training, and recomputation.
  std::array<std::unique_ptr<Executor>, 2> executors_;
  std::unique_ptr<Stages> stages_;
  std::unique_ptr<Batcher> batcher_;
  std::span<const Microbatch> unused_;  // Of the batcher's last step.
  Feed feed_;

  int segment_count_ = 0;  // The optimizer is timed on the first few.
  int64_t updated_elements_ = 0;
  Buffer segments_;
  Buffer moments_;
  Buffer squares_;
  Buffer scalars_;

  std::vector<StageSeries> stage_seconds_;
  Series round_seconds_;
  Series optimizer_seconds_;
  Series copy_seconds_;
  Series packing_seconds_;  // For one token.
};

}  // namespace deeppipe
