#include "model/section.h"

#include <algorithm>

#include "model/head.h"
#include "model/junction.h"
#include "model/modules/embedding.h"

namespace deeppipe {
namespace {

bool MemoryEnters(const ModelSpec& spec, int unit) {
  const int layer = unit - spec.layer_units().first;
  return spec.depth.has_both() && spec.depth.encoder < layer && layer < spec.depth.total();
}

// The unit must be a layer.
LayerId LayerOf(const ModelSpec& spec, int unit) {
  const int number = unit - spec.layer_units().first;
  return number < spec.depth.encoder ? LayerId{Stack::kEncoder, number}
                                     : LayerId{Stack::kDecoder, number - spec.depth.encoder};
}

// It is 0 where the stream that enters is narrow.
int64_t WideBytesInto(const ModelSpec& spec, int unit) {
  if (!spec.layer_units().Contains(unit)) return 0;
  const auto [stack, index] = LayerOf(spec, unit);
  const ResidualScheme& scheme = spec.scheme(stack);
  return scheme.is_wide() && index > 0 ? spec.PlaneBytes(scheme.WidthBefore(index).planes) : 0;
}

}  // namespace

Section::Section(const ModelSpec& spec, Range units, TensorTable& table)
    : receives_memory_(MemoryEnters(spec, units.first)) {
  const auto add = [&](Stack stack, std::unique_ptr<Part> part) {
    parts_.push_back(std::move(part));
    if (stack == Stack::kEncoder) encoder_parts_ = parts_.size();
  };
  if (units.first == 0) {
    add(spec.first_stack(), std::make_unique<Embedding>(spec, spec.first_stack(), table));
  }
  for (const Stack stack : kStacks) {
    const int offset = spec.layer_units().first + LayerId{stack, 0}.Number(spec.depth);
    const Range layers = Range{offset, spec.depth.of(stack)}.PartIn(units);
    if (layers.count == 0) continue;
    if (layers.first == 0 && stack != spec.first_stack()) {
      add(Stack::kEncoder, std::make_unique<Junction>(spec, table));
      add(stack, std::make_unique<Embedding>(spec, stack, table));
    }
    const ResidualScheme& scheme = spec.scheme(stack);
    if (scheme.is_wide() && layers.first == 0) add(stack, scheme.make_start(spec, stack));
    add(stack, std::make_unique<Layers>(spec, stack, layers, table));
    if (scheme.is_wide() && layers.end() == spec.depth.of(stack))
      add(stack, scheme.make_end(spec, stack, table));
  }
  const Range slices = spec.slice_units().PartIn(units);
  if (slices.count > 0) parts_.push_back(std::make_unique<Head>(spec, slices, table));
}

int64_t Section::KeptBytes(Mode mode) const {
  int64_t bytes = 0;
  for (const auto& part : parts_) bytes += part->KeptBytes(mode);
  return bytes;
}

int64_t Section::GradientBytes() const {
  int64_t bytes = 0;
  for (const auto& part : parts_) bytes += part->GradientBytes();
  return bytes;
}

int64_t Section::WindowBytes() const {
  int64_t bytes = 0;
  for (const auto& part : parts_) bytes += part->WindowBytes();
  return bytes;
}

PartSlots Section::SlotsOf(size_t part, Mode mode, const PartSlots& slots) const {
  PartSlots rest = slots;
  for (size_t i = 0; i < part; ++i) {
    rest.kept = rest.kept.subspan(parts_[i]->KeptBytes(mode));
    rest.window = rest.window.subspan(parts_[i]->WindowBytes());
    if (!slots.gradients.empty())
      rest.gradients = rest.gradients.subspan(parts_[i]->GradientBytes());
  }
  return rest;
}

void Section::Forward(const Pass& pass, const PartSlots& slots) const {
  const bool encodes = pass.batch.encoder.rows > 0;
  if (receives_memory_ && encodes) {
    pass.backend.Copy(pass.memory.data, pass.scratch.flow.memory.data, pass.memory.bytes());
  }
  for (size_t i = encodes ? 0 : encoder_parts_; i < parts_.size(); ++i) {
    parts_[i]->Forward(pass, SlotsOf(i, pass.mode, slots));
  }
}

void Section::BackwardInput(const Pass& pass, const PartSlots& slots) const {
  for (size_t i = parts_.size(); i-- > 0;) {
    parts_[i]->BackwardInput(pass, SlotsOf(i, pass.mode, slots));
  }
}

void Section::BackwardWeight(const Pass& pass, const PartSlots& slots) const {
  for (size_t i = 0; i < parts_.size(); ++i) {
    parts_[i]->BackwardWeight(pass, SlotsOf(i, pass.mode, slots));
  }
}

void Section::Backward(const Pass& pass, const PartSlots& slots) const {
  for (size_t i = parts_.size(); i-- > 0;) parts_[i]->Backward(pass, SlotsOf(i, pass.mode, slots));
}

int64_t FlowBytesInto(const ModelSpec& spec, int unit, Heading heading) {
  if (unit == 0 || unit == spec.units()) return 0;
  Arena counter;
  counter.TakeBytes(std::max(spec.PlaneBytes(1), WideBytesInto(spec, unit)));
  const DType memory = heading == Heading::kForward ? spec.precision : DType::kF32;
  if (MemoryEnters(spec, unit)) counter.Take(memory, spec.capacity, spec.hidden);
  if (unit > spec.slice_units().first) counter.Take(DType::kF32, spec.capacity, kLogitSumsWidth);
  return counter.used();
}

int64_t SettledBytesInto(const ModelSpec& spec, int unit) {
  if (WideBytesInto(spec, unit) == 0) return 0;
  const auto [stack, index] = LayerOf(spec, unit);
  return spec.PlaneBytes(spec.scheme(stack).WidthBefore(index).settled);
}

std::array<std::span<std::byte>, 2> FlowInto(const ModelSpec& spec, int unit, Heading heading,
                                             const Flow& flow) {
  const auto bytes = static_cast<size_t>(FlowBytesInto(spec, unit, heading));
  const auto wide = static_cast<size_t>(WideBytesInto(spec, unit));
  return {flow.wide.first(wide),
          std::span(wide > 0 ? flow.memory.data : flow.stream.data, bytes - wide)};
}

// A stack's first layer and its last may differ from the rest, and so do those where the stream
// grows.
bool RepeatsTheUnitBefore(const ModelSpec& spec, int unit) {
  if (!spec.layer_units().Contains(unit)) return false;
  const auto [stack, index] = LayerOf(spec, unit);
  const ResidualScheme& scheme = spec.scheme(stack);
  return index > 1 && index + 1 < spec.depth.of(stack) &&
         scheme.WidthBefore(index - 1) == scheme.WidthBefore(index + 1);
}

TensorTable WholeTable(const ModelSpec& spec) {
  TensorTable table(spec);
  const Section whole(spec, {0, spec.units()}, table);
  return table;
}

}  // namespace deeppipe
