#include "model/layers.h"

#include <algorithm>
#include <array>

namespace deeppipe {
namespace {

// Of a sublayer's parameters. No cache would hold more.
constexpr int64_t kMostPrefetched = 1 << 24;

MemoryRange RangeOf(const Tensor& tensor) {
  return {tensor.data, static_cast<size_t>(tensor.bytes())};
}

}  // namespace

Layers::Layers(const ModelSpec& spec, Stack stack, Range layers, TensorTable& table)
    : spec_(spec), stack_(stack), layers_(layers), parameter_offsets_{table.size()} {
  for (int layer = layers.first; layer < layers.end(); ++layer) {
    Sublayer::AddLayer(spec, {stack, layer}, table, sublayers_);
  }
  for (const Sublayer& sublayer : sublayers_) {
    kept_offsets_.push_back(kept_offsets_.back() + sublayer.bytes().from_forward);
    gradient_offsets_.push_back(gradient_offsets_.back() + sublayer.bytes().from_backward);
    later_offsets_.push_back(later_offsets_.back() + sublayer.bytes().for_later_slices);
    window_offsets_.push_back(window_offsets_.back() + sublayer.bytes().over_window);
    parameter_offsets_.push_back(sublayer.parameters_end());
  }
}

// A layer's input is the planes of the stream that are not settled. All layers have as many.
int64_t Layers::InputBytes() const {
  const StreamWidth width = spec_.scheme(stack_).WidthBefore(0);
  return spec_.PlaneBytes(width.planes - width.settled);
}

std::span<std::byte> Layers::InputOf(const Pass& pass, int layer) const {
  if (spec_.scheme(stack_).is_wide())
    return pass.scratch.flow.wide.subspan(SettledBytes(layers_.first + layer), InputBytes());
  const Tensor stream = pass.Stream(stack_);
  return {stream.data, static_cast<size_t>(stream.bytes())};
}

// Before that layer of the stack.
int64_t Layers::SettledBytes(int layer) const {
  return spec_.PlaneBytes(spec_.scheme(stack_).WidthBefore(layer).settled);
}

// F keeps the settled planes once, after all else, and B puts them back in the stream.
std::span<std::byte> Layers::KeptSettled(const Pass& pass, const PartSlots& slots) const {
  return slots.kept.first(KeptBytes(pass.mode)).last(SettledBytes(layers_.end()));
}

int64_t Layers::KeptBytes(Mode mode) const {
  if (mode == Mode::kEvaluate) return 0;
  return SettledBytes(layers_.end()) + (mode == Mode::kRecompute
                                            ? layers_.count * InputBytes() + later_offsets_.back()
                                            : kept_offsets_.back());
}

Layers::Run Layers::Whole(const PartSlots& slots) const {
  return {{0, static_cast<int>(sublayers_.size())}, slots.kept, slots.window};
}

Layers::Run Layers::InScratch(const Pass& pass, const PartSlots& slots, int layer) const {
  const int per_layer = static_cast<int>(sublayers_.size()) / layers_.count;
  Run run = {{layer * per_layer, per_layer}, pass.scratch.layer_kept, slots.window};
  if (pass.mode == Mode::kRecompute) {
    run.for_later_slices = slots.kept.subspan(layers_.count * InputBytes(), later_offsets_.back());
  }
  return run;
}

std::span<std::byte> Layers::Kept(const Run& run, int sublayer) const {
  if (!run.sublayers.Contains(sublayer)) return {};
  return run.kept.subspan(kept_offsets_[sublayer] - kept_offsets_[run.sublayers.first],
                          kept_offsets_[sublayer + 1] - kept_offsets_[sublayer]);
}

std::span<std::byte> Layers::Gradients(const PartSlots& slots, int sublayer) const {
  if (!Whole(slots).sublayers.Contains(sublayer)) return {};
  return slots.gradients.subspan(gradient_offsets_[sublayer],
                                 gradient_offsets_[sublayer + 1] - gradient_offsets_[sublayer]);
}

Sublayer::Memory Layers::MemoryOf(const Run& run, int sublayer,
                                  std::span<std::byte> gradients) const {
  const auto share = [&](std::span<std::byte> all, const std::vector<int64_t>& offsets) {
    return all.empty() ? all : all.subspan(offsets[sublayer]);
  };
  return {.from_forward = Kept(run, sublayer),
          .from_backward = gradients,
          .for_later_slices = share(run.for_later_slices, later_offsets_),
          .over_window = share(run.window, window_offsets_)};
}

// A deep stage is far larger than the cache, so each sublayer announces the next one's memory.
void Layers::Prefetch(const Pass& pass, int sublayer, MemoryRange kept, MemoryRange written) const {
  if (!Whole({}).sublayers.Contains(sublayer)) return;
  const MemoryRange weights = RangeOf(pass.parameters.Operand(ParametersOf(sublayer)));
  pass.backend.Prefetch(std::array{weights, kept, written});
}

// It is empty for a sublayer that this part lacks.
Parameter Layers::ParametersOf(int sublayer) const {
  if (!Whole({}).sublayers.Contains(sublayer)) return {};
  const int64_t first = parameter_offsets_[sublayer];
  const int64_t count = std::min(parameter_offsets_[sublayer + 1] - first, kMostPrefetched);
  return {.first = first, .rows = 1, .cols = static_cast<int>(count)};
}

void Layers::ForwardRun(const Pass& pass, const Run& run) const {
  const auto stream_input = [&](int i) {
    return run.sublayers.Contains(i) ? sublayers_[i].StreamInput(pass, Kept(run, i)) : Tensor{};
  };
  if (const Tensor first = stream_input(run.sublayers.first)) {
    pass.backend.Convert(first, sublayers_[run.sublayers.first].residual().Stream(pass, stack_));
  }
  Unfinished unfinished;
  for (int i = run.sublayers.first; i < run.sublayers.end(); ++i) {
    Prefetch(pass, i + 1, Kept(run, i + 1));
    sublayers_[i].Forward(pass, MemoryOf(run, i), stream_input(i + 1), unfinished);
    pass.poll();
  }
  unfinished.Finish(pass.backend);
}

void Layers::Forward(const Pass& pass, const PartSlots& slots) const {
  if (pass.mode == Mode::kTrain) ForwardRun(pass, Whole(slots));
  for (int layer = 0; layer < layers_.count && pass.mode != Mode::kTrain; ++layer) {
    const Run run = InScratch(pass, slots, layer);
    if (spec_.skipped_layers.Contains(LayerId{stack_, layers_.first + layer}.Number(spec_.depth))) {
      for (int i = run.sublayers.first; i < run.sublayers.end(); ++i)
        sublayers_[i].residual().Skip(pass, stack_);
      continue;
    }
    if (pass.mode == Mode::kRecompute) {
      const std::span<std::byte> input = InputOf(pass, layer);
      pass.backend.Copy(&slots.kept[layer * InputBytes()], input.data(), std::ssize(input));
    }
    ForwardRun(pass, run);
  }
  if (pass.mode == Mode::kEvaluate) return;
  if (const std::span<std::byte> settled = KeptSettled(pass, slots); !settled.empty()) {
    pass.backend.Copy(settled.data(), pass.scratch.flow.wide.data(), std::ssize(settled));
  }
}

void Layers::BeginBackward(const Pass& pass, const PartSlots& slots) const {
  if (const std::span<std::byte> settled = KeptSettled(pass, slots); !settled.empty()) {
    pass.backend.Copy(pass.scratch.flow.wide.data(), settled.data(), std::ssize(settled));
  }
  // The gradient of the encoder's output starts at the decoder's last layer.
  if (spec_.depth.has_both() && stack_ == Stack::kDecoder && layers_.end() == spec_.depth.decoder) {
    pass.backend.Fill(pass.scratch.d_flow.memory.data, 0, pass.scratch.d_flow.memory.bytes());
  }
}

void Layers::BackwardInput(const Pass& pass, const PartSlots& slots) const {
  BeginBackward(pass, slots);
  const Run run = Whole(slots);
  Unfinished unfinished;
  for (int i = run.sublayers.end() - 1; i >= 0; --i) {
    Prefetch(pass, i - 1, Kept(run, i - 1), Gradients(slots, i - 1));
    sublayers_[i].Backward(pass, Halves::Wanted::kInput, MemoryOf(run, i, Gradients(slots, i)),
                           unfinished);
    pass.poll();
  }
  unfinished.Finish(pass.backend);
}

void Layers::BackwardWeight(const Pass& pass, const PartSlots& slots) const {
  const Run run = Whole(slots);
  Unfinished nothing;
  for (int i = 0; i < run.sublayers.end(); ++i) {
    pass.backend.Prefetch(
        std::array<MemoryRange, 3>{Gradients(slots, i + 1), Kept(run, i + 1),
                                   RangeOf(pass.parameters.Gradient(ParametersOf(i + 1)))});
    sublayers_[i].Backward(pass, Halves::Wanted::kWeight, MemoryOf(run, i, Gradients(slots, i)),
                           nothing);
    pass.poll();
  }
}

// Each sublayer's W follows its B at once, while the data is in cache.
void Layers::BackwardRun(const Pass& pass, const Run& run) const {
  Unfinished unfinished;
  for (int i = run.sublayers.end() - 1; i >= run.sublayers.first; --i) {
    Prefetch(pass, i - 1, Kept(run, i - 1), RangeOf(pass.parameters.Gradient(ParametersOf(i - 1))));
    sublayers_[i].Backward(pass, Halves::Wanted::kBoth,
                           MemoryOf(run, i, pass.scratch.sublayer_gradients), unfinished);
    pass.poll();
  }
  unfinished.Finish(pass.backend);
}

void Layers::Backward(const Pass& pass, const PartSlots& slots) const {
  BeginBackward(pass, slots);
  if (pass.mode == Mode::kTrain) {
    BackwardRun(pass, Whole(slots));
    return;
  }
  for (int layer = layers_.count - 1; layer >= 0; --layer) {
    const std::span<std::byte> input = InputOf(pass, layer);
    pass.backend.Copy(input.data(), &slots.kept[layer * InputBytes()], std::ssize(input));
    ForwardRun(pass, InScratch(pass, slots, layer));
    BackwardRun(pass, InScratch(pass, slots, layer));
  }
}

}  // namespace deeppipe
