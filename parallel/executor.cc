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

bool IsTied(const Action& action) {
  return IsTransfer(action) && action.payload() == Action::TIED_GRADIENT;
}

}  // namespace

Executor::Executor(const proto::Plan& plan, const ExecutorOptions& options, Backend& backend,
                   Transport& transport)
    : options_(options),
      backend_(backend),
      transport_(transport),
      actions_(plan.ranks(options.rank)),
      last_transfers_(actions_.slot_bytes_size(), -1),
      planned_microbatches_(plan.microbatches()) {
  for (const proto::Stage& stage : plan.stages()) boundary_bytes_.push_back(stage.boundary_bytes());
  for (const int64_t bytes : actions_.slot_bytes()) {
    slots_.push_back(backend.Allocate(bytes, fmt::format("pipeline slot {}", slots_.size())));
  }
  int marks = kStartMark + 1;
  for (const Action& action : actions_.actions()) {
    descriptions_.push_back(IsTransfer(action) ? DescribePayload(action)
                                               : Describe(TaskOf(action)));
    first_marks_.push_back(marks);
    if (!IsTransfer(action)) marks += 2;
  }
  backend.ReserveMarks(marks);
  transport.Reserve(actions_.actions_size());
}

void Executor::WarmLinks() {
  // Sorted by sender and receiver, which is one order for all ranks.
  std::set<std::pair<int, int>> links;
  for (const Action& action : actions_.actions()) {
    if (action.kind() == Action::SEND) links.emplace(options_.rank, action.peer());
    if (action.kind() == Action::RECV) links.emplace(action.peer(), options_.rank);
  }
  constexpr int64_t kBytes = 256;
  const Buffer message = backend_.Allocate(kBytes, "a link's first message");
  int id = 0;
  for (const auto& [from, to] : links) {
    const bool send = from == options_.rank;
    transport_.Start({.id = id,
                      .send = send,
                      .peer = WorldRank(send ? to : from),
                      .data = message.span(),
                      .description = "a link's first message"});
    transport_.Await(id++);
  }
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
  int done_stage = -1;
  const auto announce = [&] {
    if (done_stage >= 0) stages.GradientsDone(std::exchange(done_stage, -1));
  };
  for (int index = 0; index < actions_.actions_size(); ++index) {
    const Action& action = actions_.actions(index);
    if (!IsTransfer(action) || IsTied(action)) announce();
    if (!IsTransfer(action) && TaskOf(action).has_weight_gradient() &&
        action.microbatch() == planned_microbatches_ - 1) {
      done_stage = action.stage();
    }
    if (Skipped(action)) continue;
    backend_.BeginRange(descriptions_[index].c_str());
    if (IsTransfer(action)) {
      StartTransfer(index, stages);
    } else {
      Compute(index, stages);
    }
    backend_.EndRange();
  }
  announce();
  for (int index = 0; index < actions_.actions_size(); ++index) {
    if (IsTied(actions_.actions(index))) transport_.Await(index);
  }
}

std::vector<Span> Executor::Spans() const {
  std::vector<Span> spans(actions_.actions_size());
  for (int index = 0; index < actions_.actions_size(); ++index) {
    if (IsTransfer(actions_.actions(index)) || Skipped(actions_.actions(index))) continue;
    spans[index] = {backend_.SecondsBetween(kStartMark, first_marks_[index]),
                    backend_.SecondsBetween(kStartMark, first_marks_[index] + 1)};
  }
  return spans;
}

PipelineTimes Executor::Times() const {
  PipelineTimes times;
  int last_mark = kStartMark;
  for (int index = 0; index < actions_.actions_size(); ++index) {
    if (IsTransfer(actions_.actions(index)) || Skipped(actions_.actions(index))) continue;
    last_mark = first_marks_[index] + 1;
    times.busy_seconds += backend_.SecondsBetween(first_marks_[index], last_mark);
  }
  times.phase_seconds = backend_.SecondsBetween(kStartMark, last_mark);
  return times;
}

bool Executor::Skipped(const Action& action) const {
  return action.microbatch() >= microbatches_ && !IsTied(action);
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
  backend_.Mark(first_marks_[index]);
  stages.Run(work);
  backend_.Mark(first_marks_[index] + 1);
  Poison(action.input_slot());
  if (task.has_weight_gradient()) {
    Poison(action.activation_slot());
    Poison(action.gradient_slot());
  }
}

void Executor::StartTransfer(int index, StageRunner& stages) {
  const Action& action = actions_.actions(index);
  Transfer transfer{.id = index,
                    .send = action.kind() == Action::SEND,
                    .peer = WorldRank(action.peer()),
                    .description = descriptions_[index].c_str()};
  if (IsTied(action)) {
    transfer.data = stages.TiedGradient(action.tied_use());
  } else {
    const int slot = transfer.send ? action.output_slot() : action.input_slot();
    transfer.data = Slot(slot).first(boundary_bytes_[BoundaryOf(action)]);
    last_transfers_[slot] = index;
  }
  transport_.Start(transfer);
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
