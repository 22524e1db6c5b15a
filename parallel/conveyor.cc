#include "parallel/conveyor.h"

#include <algorithm>
#include <utility>

namespace deeppipe {

Conveyor::Conveyor(const proto::Plan& plan, Options options, Backend& backend, Transport& transport)
    : plan_(plan), options_(std::move(options)), transport_(transport) {
  for (int i = 0; i < options_.microbatches; ++i) {
    messages_.push_back(backend.Allocate(MessageBytes(plan), "a batch's message"));
  }
  transport.Reserve(options_.microbatches);
}

int64_t Conveyor::MessageBytes(const proto::Plan& plan) {
  int64_t most = 0;
  for (const proto::Stage& stage : plan.stages()) most = std::max(most, stage.boundary_bytes());
  return most;
}

std::span<std::byte> Conveyor::Message(int microbatch, int stage) const {
  return messages_[microbatch].span().first(stage < 0 ? 0 : plan_.stages(stage).boundary_bytes());
}

std::optional<int> Conveyor::Turn(StageRunner& stages) {
  if (!waiting_.empty()) {
    moving_.push_back({waiting_.front(), 0});
    waiting_.pop_front();
  }
  std::vector<Transfer> group;
  for (Place& place : moving_) {
    const int microbatch = place.microbatch;
    const int stage = place.stage++;
    const std::span<std::byte> output = Message(microbatch, stage);
    if (IsOwn(stage)) {
      stages.Run({.stage = stage,
                  .microbatch = microbatch,
                  .input = Message(microbatch, stage - 1),
                  .output = output});
    }
    if (place.stage == plan_.stages_size() || IsOwn(stage) == IsOwn(place.stage)) continue;
    const int peer = plan_.stages(IsOwn(stage) ? place.stage : stage).rank();
    group.push_back({.id = microbatch,
                     .send = IsOwn(stage),
                     .peer = options_.world_ranks[peer],
                     .data = output,
                     .description = "the activations of a batch of searches"});
  }
  if (!group.empty()) transport_.StartGroup(group);
  if (moving_.empty() || moving_.front().stage < plan_.stages_size()) return std::nullopt;
  const int done = moving_.front().microbatch;
  moving_.pop_front();
  return done;
}

}  // namespace deeppipe
