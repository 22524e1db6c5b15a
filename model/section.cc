#include "model/section.h"

#include <algorithm>

#include "model/embedding.h"
#include "model/head.h"
#include "model/junction.h"

namespace deeppipe {
namespace {

bool MemoryEnters(const ModelSpec& spec, int unit) {
  return spec.depth.has_both() && spec.depth.encoder < unit && unit < spec.depth.total();
}

}  // namespace

Section::Section(const ModelSpec& spec, Range units, TensorTable& table)
    : receives_memory_(MemoryEnters(spec, units.first)) {
  for (const Stack stack : kStacks) {
    const int offset = stack == Stack::kEncoder ? 0 : spec.depth.encoder;
    const int first = std::max(units.first - offset, 0);
    const int end = std::min(units.end() - offset, spec.depth.of(stack));
    if (first >= end) continue;
    if (first == 0 && offset > 0) parts_.push_back(std::make_unique<Junction>(spec, table));
    if (stack == Stack::kDecoder) encoder_parts_ = parts_.size();
    if (first == 0) parts_.push_back(std::make_unique<Embedding>(spec, stack, table));
    parts_.push_back(std::make_unique<Layers>(spec, stack, Range{first, end - first}, table));
    if (stack == Stack::kEncoder) encoder_parts_ = parts_.size();
  }
  if (units.end() == spec.units()) parts_.push_back(std::make_unique<Head>(spec, table));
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

PartSlots Section::SlotsOf(size_t part, Mode mode, const PartSlots& slots) const {
  PartSlots rest = slots;
  for (size_t i = 0; i < part; ++i) {
    rest.kept = rest.kept.subspan(parts_[i]->KeptBytes(mode));
    if (!slots.gradients.empty())
      rest.gradients = rest.gradients.subspan(parts_[i]->GradientBytes());
  }
  return rest;
}

void Section::Forward(const Pass& pass, const PartSlots& slots) const {
  const bool encodes = pass.batch.encoder.rows > 0;
  if (receives_memory_ && encodes) {
    pass.backend.Convert(pass.memory, pass.RowsOf(pass.scratch.flow.memory, Stack::kEncoder));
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

int64_t FlowBytesInto(const ModelSpec& spec, int unit) {
  if (unit == 0 || unit == spec.units()) return 0;
  Arena counter;
  counter.Take(DType::kF32, spec.capacity, spec.hidden);
  return counter.used() * (MemoryEnters(spec, unit) ? 2 : 1);
}

bool UsesEmbeddings(const ModelSpec& spec, Range units) {
  return units.Contains(0) || units.Contains(spec.depth.encoder) ||
         units.Contains(spec.depth.total());
}

// Within a stack, only the first layer differs from the rest.
bool RepeatsTheUnitBefore(const ModelSpec& spec, int unit) {
  return unit > 0 && !UsesEmbeddings(spec, {unit - 1, 2});
}

TensorTable WholeTable(const ModelSpec& spec) {
  TensorTable table(spec);
  const Section whole(spec, {0, spec.units()}, table);
  return table;
}

}  // namespace deeppipe
