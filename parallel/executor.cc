#include "parallel/executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

namespace deeppipe {
namespace {

using proto::Action;

constexpr int kStartMark = 0;
constexpr uint8_t kNanByte = 0xff;  // In fp32 and in bf16.

}  // namespace

Executor::Executor(const proto::Plan& plan, const ExecutorOptions& options, Backend& backend,
                   Transport& transport)
    : options_(options),
      backend_(backend),
      transport_(transport),
      actions_(plan.ranks(options.rank)),
      last_transfers_(actions_.slot_bytes_size(), -1) {
  for (const proto::Stage& stage : plan.stages()) boundary_bytes_.push_back(stage.boundary_bytes());
  for (const int64_t bytes : actions_.slot_bytes()) {
    slots_.push_back(backend.Allocate(bytes, fmt::format("pipeline slot {}", slots_.size())));
  }
  int marks = kStartMark + 1;
  for (const Phase phase : kPhases) {
    for (const Action& action : ActionsOf(actions_, phase)) {
      prepared_.push_back(
          {IsTransfer(action) ? DescribePayload(action) : Describe(TaskOf(action)), marks});
      if (MovesParameters(action))
        prepared_.back().parameter_memory = options.parameter_memory(action);
      if (!IsTransfer(action)) marks += 2;
    }
  }
  group_.reserve(2 * static_cast<size_t>(plan.replicas()));
  unawaited_.reserve(prepared_.size());
  backend.ReserveMarks(marks);
  transport.Reserve(static_cast<int>(prepared_.size()));
}

void Executor::WarmLinks() {
  // Sorted by sender and receiver, which is one order for all ranks.
  std::set<std::pair<int, int>> links;
  int replicas = 1;
  for (const Phase phase : kPhases) {
    for (const Action& action : ActionsOf(actions_, phase)) {
      replicas = std::max(replicas, action.replica_offset() + 1);
      if (IsBetweenReplicas(action)) continue;
      if (action.kind() == Action::SEND) links.emplace(options_.rank, action.peer());
      if (action.kind() == Action::RECV) links.emplace(action.peer(), options_.rank);
    }
  }
  constexpr int64_t kBytes = 256;
  constexpr const char* kWhat = "a link's first message";
  const Buffer messages = backend_.Allocate(replicas * kBytes, kWhat);
  int id = 0;
  const auto message = [&](bool send, int peer, int place) {
    return Transfer{id++, send, peer, messages.span().subspan(place * kBytes, kBytes), kWhat};
  };
  for (const auto& [from, to] : links) {
    const bool send = from == options_.rank;
    transport_.Start(message(send, WorldRank(send ? to : from), 0));
    transport_.Await(id - 1);
  }
  std::vector<Transfer> group;
  for (int offset = 1; offset < replicas; ++offset) {
    group.push_back(message(true, options_.replica_ranks[offset], 0));
    group.push_back(message(false, options_.replica_ranks[offset], offset));
  }
  if (!group.empty()) transport_.StartGroup(group);
  transport_.Finish();
}

void Executor::Rehearse(StageRunner& stages) {
  backend_.Rehearse([&] {
    for (int index = 0; index < actions_.actions_size(); ++index) {
      if (!IsTransfer(actions_.actions(index))) Compute(index, stages);
    }
  });
}

void Executor::Run(StageRunner& stages, int microbatches) {
  microbatches_ = microbatches;
  std::ranges::fill(last_transfers_, -1);
  backend_.Mark(kStartMark);
  for (int index = 0; index < actions_.actions_size(); ++index) {
    const Action& action = actions_.actions(index);
    if (Skipped(action)) continue;
    backend_.BeginRange(prepared_[index].description.c_str());
    if (IsTransfer(action)) {
      StartTransfer(index, action);
    } else {
      Compute(index, stages);
    }
    backend_.EndRange();
  }
  AwaitParameters();
}

void Executor::Run(Phase phase) {
  int id = 0;
  for (const Phase earlier : kPhases)
    id += earlier < phase ? ActionsOf(actions_, earlier).size() : 0;
  for (const Action& action : ActionsOf(actions_, phase)) {
    StartTransfer(id++, action);
    if (!action.with_next()) AwaitParameters();
  }
}

std::vector<Span> Executor::Spans() const {
  std::vector<Span> spans(actions_.actions_size());
  for (int index = 0; index < actions_.actions_size(); ++index) {
    if (IsTransfer(actions_.actions(index)) || Skipped(actions_.actions(index))) continue;
    spans[index] = {backend_.SecondsBetween(kStartMark, prepared_[index].first_mark),
                    backend_.SecondsBetween(kStartMark, prepared_[index].first_mark + 1)};
  }
  return spans;
}

PipelineTimes Executor::Times() const {
  PipelineTimes times;
  int last_mark = kStartMark;
  for (int index = 0; index < actions_.actions_size(); ++index) {
    if (IsTransfer(actions_.actions(index)) || Skipped(actions_.actions(index))) continue;
    last_mark = prepared_[index].first_mark + 1;
    times.busy_seconds += backend_.SecondsBetween(prepared_[index].first_mark, last_mark);
  }
  times.phase_seconds = backend_.SecondsBetween(kStartMark, last_mark);
  return times;
}

bool Executor::Skipped(const Action& action) const {
  return action.microbatch() >= microbatches_ && !MovesParameters(action);
}

int Executor::WorldRank(int rank) const {
  return options_.world_ranks.empty() ? rank : options_.world_ranks[rank];
}

std::span<std::byte> Executor::Slot(int slot) const {
  return slot < 0 ? std::span<std::byte>() : slots_[slot].span();
}

void Executor::Compute(int index, StageRunner& stages) {
  const Action& action = actions_.actions(index);
  const Task task = TaskOf(action);
  Work work{.kind = task.kind,
            .stage = task.stage,
            .microbatch = task.microbatch,
            .activations = Slot(action.activation_slot()),
            .gradients = Slot(action.gradient_slot())};
  if (action.input_slot() >= 0) {
    AwaitSlot(action.input_slot());
    work.input =
        Slot(action.input_slot()).first(boundary_bytes_[task.stage - (task.is_forward() ? 1 : 0)]);
  }
  if (action.output_slot() >= 0) {
    if (AwaitSlot(action.output_slot())) Poison(action.output_slot());
    work.output =
        Slot(action.output_slot()).first(boundary_bytes_[task.stage - (task.is_forward() ? 0 : 1)]);
  }
  backend_.Mark(prepared_[index].first_mark);
  stages.Run(work);
  backend_.Mark(prepared_[index].first_mark + 1);
  Poison(action.input_slot());
  if (task.has_weight_gradient()) {
    Poison(action.activation_slot());
    Poison(action.gradient_slot());
  }
}

void Executor::StartTransfer(int id, const Action& action) {
  Transfer transfer{.id = id,
                    .send = action.kind() == Action::SEND,
                    .peer = IsBetweenReplicas(action)
                                ? options_.replica_ranks[action.replica_offset()]
                                : WorldRank(action.peer()),
                    .data = prepared_[id].parameter_memory,
                    .description = prepared_[id].description.c_str()};
  if (!MovesParameters(action)) {
    const int slot = transfer.send ? action.output_slot() : action.input_slot();
    transfer.data = Slot(slot).first(boundary_bytes_[BoundaryOf(action)]);
    last_transfers_[slot] = id;
    group_.push_back(transfer);
  } else if (!transfer.data.empty()) {
    unawaited_.push_back(id);
    group_.push_back(transfer);
  }
  if (action.with_next() || group_.empty()) return;
  transport_.StartGroup(group_);
  group_.clear();
}

void Executor::AwaitParameters() {
  for (const int id : unawaited_) transport_.Await(id);
  unawaited_.clear();
}

// Returns whether there was a transfer to wait for.
bool Executor::AwaitSlot(int slot) {
  const int transfer = std::exchange(last_transfers_[slot], -1);
  if (transfer >= 0) transport_.Await(transfer);
  return transfer >= 0;
}

void Executor::Poison(int slot) {
  if (options_.poison_slots && slot >= 0) {
    backend_.Fill(slots_[slot].data(), kNanByte, slots_[slot].size());
  }
}

}  // namespace deeppipe
