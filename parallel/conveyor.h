// Carries micro-batches forward through a plan's stages again and again, as decoding does, and
// never drains the pipeline between their passes.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "parallel/executor.h"

namespace deeppipe {

// In each turn, one waiting micro-batch enters the first stage, and every micro-batch on its way
// runs one stage. All ranks make the same calls, so they agree on where each one is. A turn's
// transfers start as one group after all of its compute, and so cannot deadlock.
class Conveyor {
 public:
  struct Options {
    int rank = 0;                  // In the pipeline.
    std::vector<int> world_ranks;  // Of the pipeline's ranks.
    int microbatches = 0;
  };
  // The plan gives only the stages' ranks and the sizes of their messages. It must outlive this.
  Conveyor(const proto::Plan& plan, Options options, Backend& backend, Transport& transport);

  // What each micro-batch takes on every rank.
  static int64_t MessageBytes(const proto::Plan& plan);

  // The micro-batch must be neither waiting nor on its way.
  void Add(int microbatch) { waiting_.push_back(microbatch); }
  bool empty() const { return waiting_.empty() && moving_.empty(); }

  // Queues one turn, which the caller ends with Transport::Finish. Returns the micro-batch that
  // has run the last stage, if one has.
  std::optional<int> Turn(StageRunner& stages);

 private:
  struct Place {
    int microbatch;
    int stage;
  };
  // The output of a stage, which replaces its input. It is empty before the first stage.
  std::span<std::byte> Message(int microbatch, int stage) const;
  bool IsOwn(int stage) const { return plan_.stages(stage).rank() == options_.rank; }

  const proto::Plan& plan_;
  Options options_;
  Transport& transport_;
  std::vector<Buffer> messages_;  // By micro-batch.
  std::deque<int> waiting_;
  std::deque<Place> moving_;  // The furthest comes first.
};

}  // namespace deeppipe
