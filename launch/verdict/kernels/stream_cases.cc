// The kernels of the residual schemes with wide streams, as a usual sublayer calls them.
#include "launch/verdict/kernels/cases.h"

namespace deeppipe::verdict {
namespace {

constexpr int kStreams = 4;
constexpr int kSources = 6;

// Unless the read is `measured`, it has been run, and its gates are only inputs.
ReadStreamsArgs BindRead(Operands& memory, const Shape& shape, int parts, bool measured) {
  using enum DType;
  const int rows = shape.tokens;
  StreamGates gates = {kStreams, parts};
  gates.logits = memory.Input(kF32, rows, gates.count());
  gates.scales = memory.Input(kF32, 1, parts);
  gates.biases = memory.Input(kF32, 1, gates.count());
  const auto result = [&](int cols) {
    return measured ? memory.Output(kF32, rows, cols) : memory.Spare(kF32, rows, cols);
  };
  gates.inverse_rms = result(1);
  gates.values = result(gates.count());
  const ReadStreamsArgs args = {gates, memory.Updated(kF32, rows, kStreams * shape.hidden), 1e-5F,
                                result(shape.hidden)};
  if (!measured) memory.Compute([&](Backend& cpu) { cpu.ReadStreams(args); });
  return args;
}

Operation BindStreamsForward(Operands& memory, const Shape& shape, int parts) {
  const ReadStreamsArgs read = BindRead(memory, shape, parts, true);
  const WriteStreamsArgs write = {
      read.gates, memory.Input(DType::kBf16, shape.tokens, shape.hidden), read.streams,
      memory.Output(DType::kBf16, shape.tokens, read.streams.cols)};
  return [=](Backend& backend) {
    backend.ReadStreams(read);
    backend.WriteStreams(write);
  };
}

Operation BindStreamsBackward(Operands& memory, const Shape& shape, int parts) {
  using enum DType;
  const int rows = shape.tokens;
  const ReadStreamsArgs forward = BindRead(memory, shape, parts, false);
  const StreamGates& gates = forward.gates;
  const WriteStreamsBackwardArgs write = {gates,
                                          memory.Input(kBf16, rows, shape.hidden),
                                          memory.Input(kBf16, rows, forward.streams.cols),
                                          forward.streams,
                                          memory.Output(kF32, rows, shape.hidden),
                                          memory.Output(kF32, rows, gates.count() + parts)};
  const ReadStreamsBackwardArgs read = {gates,
                                        write.kept,
                                        memory.Input(kF32, rows, shape.hidden),
                                        write.d_gates,
                                        memory.Output(kBf16, rows, gates.count()),
                                        write.d_streams};
  return [=](Backend& backend) {
    backend.WriteStreamsBackward(write);
    backend.ReadStreamsBackward(read);
  };
}

Operation BindSources(Operands& memory, const Shape& shape, bool backward) {
  using enum DType;
  const int rows = shape.tokens;
  const auto planes = [&](const Tensor& all) {
    return Planes{all.Rows(0, rows), int64_t{rows} * shape.hidden};
  };
  const auto result = [&](DType dtype, int cols) {
    return backward ? memory.Spare(dtype, rows, cols) : memory.Output(dtype, rows, cols);
  };
  const MixSourcesArgs forward = {planes(memory.Input(kF32, kSources * rows, shape.hidden)),
                                  kSources,
                                  memory.Input(kF32, 1, shape.hidden),
                                  memory.Input(kF32, 1, shape.hidden),
                                  1e-5F,
                                  result(kF32, 2 * kSources + 1),
                                  result(kBf16, shape.hidden),
                                  result(kF32, shape.hidden)};
  if (!backward) return [=](Backend& backend) { backend.MixSources(forward); };
  memory.Compute([&](Backend& cpu) { cpu.MixSources(forward); });
  const MixSourcesBackwardArgs args = {forward, memory.Input(kF32, rows, shape.hidden),
                                       planes(memory.Updated(kF32, kSources * rows, shape.hidden)),
                                       memory.Output(kBf16, rows, shape.hidden),
                                       memory.Output(kBf16, rows, shape.hidden)};
  return [=](Backend& backend) { backend.MixSourcesBackward(args); };
}

}  // namespace

std::vector<Case> StreamCases(const Shape& shape) {
  std::vector<Case> cases;
  for (const int parts : {2, 3}) {
    const std::string name = parts == 2 ? "ihc streams" : "mhc streams";
    cases.push_back({.name = name + " F", .bind = [=](Operands& memory) {
                       return BindStreamsForward(memory, shape, parts);
                     }});
    cases.push_back({.name = name + " B", .bind = [=](Operands& memory) {
                       return BindStreamsBackward(memory, shape, parts);
                     }});
  }
  for (const bool backward : {false, true}) {
    cases.push_back({.name = backward ? "sources B" : "sources F", .bind = [=](Operands& memory) {
                       return BindSources(memory, shape, backward);
                     }});
  }
  return cases;
}

}  // namespace deeppipe::verdict
