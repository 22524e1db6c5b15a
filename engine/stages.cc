#include "engine/stages.h"

#include <algorithm>
#include <utility>

#include "model/description.h"
#include "model/spec/positions.h"
#include "model/working_memory.h"

namespace deeppipe {
namespace {

// What every activation slot starts with.
struct SlotFront {
  Batch batch;
  Tensor memory;
  intptr_t* window_slots;

  static SlotFront Bind(Arena& arena, const ModelSpec& spec) {
    return {
        Batch::Bind(arena, spec.capacity, spec.window_slices),
        spec.depth.has_both() ? arena.Take(spec.precision, spec.capacity, spec.hidden) : Tensor{},
        arena.Take<intptr_t>(spec.sliced() ? spec.window_slices : 0)};
  }
};

}  // namespace

std::vector<Range> UnitsOfStages(const proto::Plan& plan) {
  std::vector<Range> units;
  for (const proto::Stage& stage : plan.stages()) {
    units.push_back({units.empty() ? 0 : units.back().end(), stage.chain_units()});
  }
  return units;
}

int64_t Stages::SlotOverheadBytes(const ModelSpec& spec) {
  Arena counter;
  SlotFront::Bind(counter, spec);
  return counter.used();
}

Stages::Stages(const ModelSpec& spec, const proto::Plan& plan, const Options& options,
               Backend& backend, Transport& transport)
    : spec_(spec), backend_(backend), transport_(transport) {
  Build(plan, options);
  const ScratchOptions scratch = {
      .backward = options.training,
      .logit_rows = slices_.empty() ? 0 : backend.LogitRows(ExtentsOf(spec)),
      .last_slices = has_losses_ ? plan.stages().rbegin()->head_slices() : 1};
  Arena counter;
  BindScratch(counter, spec, scratch);
  scratch_memory_ = backend.Allocate(counter.used(), "scratch");
  Arena arena(scratch_memory_.span());
  scratch_ = BindScratch(arena, spec, scratch);
  evaluation_slot_ = backend.Allocate(SlotOverheadBytes(spec), "the evaluation slot");

  const std::vector<float> positions = PositionTable(spec);
  backend.Upload(scratch_.position_table.data, positions.data(), scratch_.position_table.bytes());
  backend.Synchronize();
}

void Stages::Build(const proto::Plan& plan, const Options& options) {
  const std::vector<Range> units = UnitsOfStages(plan);
  for (int number = 0; number < plan.stages_size(); ++number) {
    if (plan.stages(number).rank() == options.rank) stages_[number].units = units[number];
  }
  has_losses_ = stages_.contains(plan.stages_size() - 1);

  TensorTable table(spec_);
  std::vector<ParameterGroup> groups;
  for (auto& [number, stage] : stages_) {
    const auto first = static_cast<int>(table.segments().size());
    stage.section = std::make_unique<Section>(spec_, stage.units, table);
    if (const int64_t bytes = stage.section->WindowBytes(); bytes > 0) {
      stage.window = backend_.Allocate(bytes, "a window's keys and values");
    }
    groups.push_back({number, {first, static_cast<int>(table.segments().size()) - first}});
    const Range slices = spec_.slice_units().PartIn(stage.units);
    for (int slice = slices.first; slice < slices.end(); ++slice) slices_.push_back(slice);
  }
  const Parameters::Options buffers = {.precision = spec_.precision, .gradients = options.training};
  weights_ = options.lender != nullptr
                 ? options.lender->weights_
                 : std::make_shared<Weights>(std::move(table), std::move(groups), buffers,
                                             options.replica, backend_);
}

bool Stages::Holds(LayerId layer) const {
  return std::ranges::any_of(stages_, [&](const auto& numbered) {
    return numbered.second.units.Contains(spec_.layer_units().first + layer.Number(spec_.depth));
  });
}

void Stages::Compute(const Stage& stage, const Work& work, const StageInput& input) {
  const std::span<std::byte> slot =
      input.mode == Mode::kEvaluate ? evaluation_slot_.span() : work.activations;
  Arena arena(slot);
  SlotFront front = SlotFront::Bind(arena, spec_);
  const Batch& host = input.feed.batch(work.microbatch);
  front.batch.encoder.rows = host.encoder.rows;
  front.batch.decoder.rows = host.decoder.rows;
  if (work.kind == proto::Action::F) {
    backend_.Upload(front.batch.header, host.header,
                    Batch::Bytes(spec_.capacity, spec_.window_slices));
    if (!work.run_slots.empty()) {
      backend_.Copy(front.window_slots, work.run_slots.data(),
                    std::ssize(std::as_bytes(work.run_slots)));
    }
  }

  const auto poll = [&] { transport_.Poll(); };
  const Pass pass = {.backend = backend_,
                     .parameters = weights_->parameters(),
                     .scratch = scratch_,
                     .mode = input.mode,
                     .batch = front.batch,
                     .memory = front.memory.Rows(0, host.encoder.rows),
                     .poll = poll,
                     .observer = input.observer,
                     .window_slots = front.window_slots};
  const PartSlots slots = {slot.subspan(arena.used()), work.gradients, stage.window.span()};
  const Section& section = *stage.section;
  if (input.observer != nullptr) {
    section.Forward(pass, slots);
    return;
  }
  backend_.Replay({&section, work.kind, slot.data(), work.gradients.data()}, [&] {
    if (work.kind == proto::Action::F) section.Forward(pass, slots);
    if (work.kind == proto::Action::B) section.BackwardInput(pass, slots);
    if (work.kind == proto::Action::W) section.BackwardWeight(pass, slots);
    if (work.kind == proto::Action::BW) section.Backward(pass, slots);
  });
}

// Messages are copied outside the graph, so that it does not depend on their slots. A message that
// is shorter than the flow lacks the flow's front, which its receiver already holds.
void Stages::PassFlow(const Work& work, FunctionRef<void()> compute) {
  const Range units = stages_.at(work.stage).units;
  const bool forward = work.kind == proto::Action::F;
  const Flow& flow = forward ? scratch_.flow : scratch_.d_flow;
  const Heading heading = forward ? Heading::kForward : Heading::kBackward;
  const auto copy = [&](std::byte* to, const std::byte* from, size_t bytes) {
    if (bytes > 0) backend_.Copy(to, from, static_cast<int64_t>(bytes));
  };

  const auto in = FlowInto(spec_, forward ? units.first : units.end(), heading, flow);
  const size_t held = in[0].size() + in[1].size() - work.input.size();
  if (held > 0) copy(in[0].data(), settled_.at(work.microbatch), held);
  copy(in[0].subspan(held).data(), work.input.data(), in[0].size() - held);
  copy(in[1].data(), work.input.last(in[1].size()).data(), in[1].size());
  compute();
  const auto out = FlowInto(spec_, forward ? units.end() : units.first, heading, flow);
  const size_t wide = work.output.size() - out[1].size();
  copy(work.output.data(), out[0].last(wide).data(), wide);
  copy(work.output.subspan(wide).data(), out[1].data(), out[1].size());
}

void Stages::Run(const Work& work, const StageInput& input) {
  const Stage& stage = stages_.at(work.stage);
  if (work.kind == proto::Action::W) {
    Compute(stage, work, input);
    return;
  }
  PassFlow(work, [&] { Compute(stage, work, input); });
  if (const int64_t settled = SettledBytesInto(spec_, stage.units.end());
      settled > 0 && work.kind == proto::Action::F && input.mode != Mode::kEvaluate) {
    settled_[work.microbatch] = &work.activations[SlotOverheadBytes(spec_) +
                                                  stage.section->KeptBytes(input.mode) - settled];
  }
  const bool finds_losses = work.kind != proto::Action::F || input.mode == Mode::kEvaluate;
  if (stage.units.end() == spec_.units() && finds_losses) {
    backend_.Download(input.feed.row_losses(work.microbatch), scratch_.losses.data,
                      scratch_.losses.bytes());
  }
}

// Shapes change from pass to pass, so there is no graph.
void Stages::Decode(const Work& work, const Batch& batch, const Decoding& decoding) {
  Arena arena(evaluation_slot_.span());
  const auto poll = [&] { transport_.Poll(); };
  const Pass pass = {.backend = backend_,
                     .parameters = weights_->parameters(),
                     .scratch = scratch_,
                     .mode = Mode::kEvaluate,
                     .batch = batch,
                     .memory = SlotFront::Bind(arena, spec_).memory.Rows(0, batch.encoder.rows),
                     .poll = poll,
                     .decoding = &decoding};
  PassFlow(work, [&] { stages_.at(work.stage).section->Forward(pass, {}); });
}

}  // namespace deeppipe
