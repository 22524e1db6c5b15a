#include "parallel/executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>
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
      stages_(plan.stages().begin(), plan.stages().end()),
      run_length_(plan.slices()),
      rings_(plan.replicas()),
      last_transfers_(actions_.slot_bytes_size(), -1),
      present_(plan.microbatches()) {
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
  backend.ReserveMarks(marks);
  PrepareExchanges(plan.piece_bytes());
  if (run_length_ > 1 && !plan.forward_only()) ListRunSlots(plan.microbatches());
}

void Executor::PrepareExchanges(int64_t piece_bytes) {
  int ids = static_cast<int>(prepared_.size());
  int64_t inbox_bytes = 0;
  int id = 0;
  for (const Phase phase : kPhases) {
    for (const Action& action : ActionsOf(actions_, phase)) {
      Prepared& prepared = prepared_[id++];
      if (!IsTransfer(action) || action.payload() != Action::REPLICA_GRADIENT) continue;
      group_.push_back(TransferOf(id - 1, action));
      if (action.with_next()) continue;
      const GradientExchange& exchange = prepared.exchange.emplace(
          group_, GradientExchange::Options{
                      rings_.PlaceOf(options_.replica, action.across_groups()), piece_bytes});
      group_.clear();
      prepared.first_exchange_id = std::exchange(ids, ids + exchange.ids());
      inbox_bytes = std::max(inbox_bytes, exchange.InboxBytes());
    }
  }
  if (inbox_bytes > 0) inbox_ = backend_.Allocate(inbox_bytes, "the other replicas' gradients");
  unawaited_.reserve(ids);
  transport_.Reserve(ids);
}

void Executor::ListRunSlots(int microbatches) {
  std::vector<intptr_t> addresses(stages_.size() * microbatches);
  for (const Action& action : actions_.actions()) {
    if (action.kind() != Action::F) continue;
    addresses[action.stage() * microbatches + action.microbatch()] =
        reinterpret_cast<intptr_t>(Slot(action.activation_slot()).data());
  }
  run_slots_ =
      backend_.Allocate(std::ssize(std::as_bytes(std::span(addresses))), "the slots' addresses");
  backend_.Upload(run_slots_.data(), addresses.data(), run_slots_.size());
  backend_.Synchronize();
}

void Executor::WarmLinks() {
  // Sorted by kind, sender and receiver, which is one order for all ranks.
  std::set<std::tuple<bool, int, int>> links;
  std::set<std::pair<bool, bool>> between_replicas;
  for (const Phase phase : kPhases) {
    for (const Action& action : ActionsOf(actions_, phase)) {
      if (IsBetweenReplicas(action)) {
        between_replicas.emplace(action.closing(), action.across_groups());
      } else if (action.kind() == Action::SEND) {
        links.emplace(action.closing(), options_.rank, action.peer());
      } else if (action.kind() == Action::RECV) {
        links.emplace(action.closing(), action.peer(), options_.rank);
      }
    }
  }
  constexpr int64_t kBytes = 256;
  constexpr const char* kWhat = "a link's first message";
  const int replicas = std::max(1, static_cast<int>(options_.replica_ranks.size()));
  const Buffer messages = backend_.Allocate(replicas * kBytes, kWhat);
  int id = 0;
  const auto message = [&](bool closing, bool send, int peer, int place) {
    return Transfer{id++,  send,   peer, messages.span().subspan(place * kBytes, kBytes),
                    kWhat, closing};
  };
  for (const auto& [closing, from, to] : links) {
    const bool send = from == options_.rank;
    transport_.Start(message(closing, send, WorldRank(send ? to : from), 0));
    transport_.Await(id - 1);
  }
  for (const auto& [closing, across] : between_replicas) {
    std::vector<Transfer> group;
    for (int offset = 1; offset < rings_.Size(across); ++offset) {
      group.push_back(message(closing, true, RankInRing(offset, across), 0));
      group.push_back(message(closing, false, RankInRing(offset, across), offset));
    }
    transport_.StartGroup(group);
    for (const Transfer& transfer : group) transport_.Await(transfer.id);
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

void Executor::Run(StageRunner& stages, const std::vector<bool>& present) {
  present_ = present;
  std::ranges::fill(last_transfers_, -1);
  backend_.Mark(kStartMark);
  for (int index = 0; index < actions_.actions_size(); ++index) {
    const Action& action = actions_.actions(index);
    if (!IsTransfer(action) && Skipped(action)) continue;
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
  return !MovesParameters(action) && !present_[action.microbatch()];
}

int Executor::WorldRank(int rank) const {
  return options_.world_ranks.empty() ? rank : options_.world_ranks[rank];
}

int Executor::RankInRing(int offset, bool across) const {
  return options_.replica_ranks[rings_.ReplicaAt(options_.replica, offset, across)];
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
    work.input = Slot(action.input_slot())
                     .first(MessageBytes(stages_[task.stage - (task.is_forward() ? 1 : 0)],
                                         task.is_forward()));
  }
  if (action.output_slot() >= 0) {
    if (AwaitSlot(action.output_slot())) Poison(action.output_slot());
    work.output = Slot(action.output_slot())
                      .first(MessageBytes(stages_[task.stage - (task.is_forward() ? 0 : 1)],
                                          task.is_forward()));
  }
  if (run_slots_.size() > 0) {
    const int64_t cell = task.stage * std::ssize(present_) + task.microbatch;
    work.run_slots = {run_slots_.As<intptr_t>() + cell / run_length_ * run_length_,
                      static_cast<size_t>(run_length_)};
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

Transfer Executor::TransferOf(int id, const Action& action) const {
  return {.id = id,
          .send = action.kind() == Action::SEND,
          .peer = IsBetweenReplicas(action)
                      ? RankInRing(action.replica_offset(), action.across_groups())
                      : WorldRank(action.peer()),
          .data = prepared_[id].parameter_memory,
          .description = prepared_[id].description.c_str(),
          .closing = action.closing()};
}

void Executor::StartTransfer(int id, const Action& action) {
  if (action.payload() == Action::REPLICA_GRADIENT) {
    Prepared& prepared = prepared_[id];
    if (!prepared.exchange) return;
    return prepared.exchange->Start(transport_, prepared.first_exchange_id, inbox_.span(),
                                    unawaited_);
  }
  Transfer transfer = TransferOf(id, action);
  if (!MovesParameters(action) && !Skipped(action)) {
    const int slot = transfer.send ? action.output_slot() : action.input_slot();
    const bool is_forward = action.payload() == Action::ACTIVATION;
    transfer.data = Slot(slot).first(MessageBytes(stages_[BoundaryOf(action)], is_forward));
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
