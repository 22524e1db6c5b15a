#include "launch/verdict/kernels/measure.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <thread>

#include "launch/verdict/kernels/bench.h"
#include "launch/verdict/kernels/cases.h"
#include "launch/verdict/report.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"

namespace deeppipe::verdict {
namespace {

constexpr int kUsualTokens = 8192;
constexpr int kMostCandidates = 8;
// In the order of kKernelGroups.
constexpr std::array kCasesOfGroups = {AttentionCases, LlamaCases,  NormCases,
                                       StreamCases,    UpdateCases, ProductCases};

void Print(const Measurement& line) {
  fmt::print("{}\n", line.dump());
  std::fflush(stdout);
}

class Measurer {
 public:
  explicit Measurer(bool tiny) : tiny_(tiny) {}

  void Ceilings() {
    const int side = tiny_ ? 16 : 8192;
    const Shape square = {.hidden = side, .ffn = side, .heads = side / 16, .tokens = side};
    const auto matrix = [&](Operands& memory, DType dtype) {
      return memory.Input(dtype, side, side);
    };
    const Case product = {.bind = [&](Operands& memory) -> Operation {
      const LinearArgs args = {.x = matrix(memory, DType::kBf16),
                               .weight = matrix(memory, DType::kBf16),
                               .y = memory.Output(DType::kBf16, side, side)};
      return [=](Backend& backend) { backend.Linear(args); };
    }};
    const auto adding = [](int count) {
      return Case{.bind = [=](Operands& memory) -> Operation {
        auto* sum = memory.Updated(DType::kF32, 1, count).Row<float>();
        const auto* addend = memory.Input(DType::kF32, 1, count).Row<float>();
        return [=](Backend& backend) { backend.Add(sum, addend, count); };
      }};
    };
    const auto seconds = [&](const Case& one) { return Start(square, one).Seconds(); };
    const double elements = static_cast<double>(side) * side;
    Print({{"ceiling", "teraflops"}, {"value", 2e-12 * elements * side / seconds(product)}});
    Print({{"ceiling", "gb_per_second"},
           {"value", 3e-9 * kFloatBytes * elements / seconds(adding(side * side))}});
    Print({{"ceiling", "launch_microseconds"}, {"value", 1e6 * seconds(adding(1))}});
  }

  void Kernels(std::vector<Case> (*cases_of)(const Shape&)) {
    for (const Shape& shape : Shapes(std::array{kUsualTokens})) {
      for (const Case& one : cases_of(shape)) {
        Bench bench = Start(shape, one);
        const Bench::Check check = bench.Compare();
        Print({{"kernel", one.name},
               {"width", shape.hidden},
               {"rows", shape.tokens},
               {"error", check.error},
               {"repeats", check.repeats},
               {"gigaflops", one.flops / 1e9},
               {"megabytes", static_cast<double>(bench.traffic_bytes()) / 1e6},
               {"microseconds", 1e6 * bench.Seconds()}});
      }
    }
  }

  void Algorithms() {
    for (const Shape& shape : Shapes(kMicrobatchSizes)) {
      for (const Case& one : ProductCases(shape)) TryAlgorithms(shape, one);
    }
  }

 private:
  std::vector<Shape> Shapes(std::span<const int> sizes) const {
    if (tiny_) return {kHeadlineShape.Tiny()};
    std::vector<Shape> shapes;
    for (Shape shape : {kHeadlineShape, kWideShape}) {
      for (const int tokens : sizes) {
        shape.tokens = tokens;
        shapes.push_back(shape);
      }
    }
    return shapes;
  }

  Bench Start(const Shape& shape, const Case& one) {
    gpu_->Prepare(ExtentsOf(shape));
    cpu_->Prepare(ExtentsOf(shape));
    return {{.gpu = *gpu_, .cpu = *cpu_}, one, tiny_};
  }

  void TryAlgorithms(const Shape& shape, const Case& one) {
    Bench bench = Start(shape, one);
    std::vector<double> times;
    std::vector<std::string> algorithms;
    for (trial_.candidate = 0; trial_.candidate < kMostCandidates; ++trial_.candidate) {
      gpu_->Prepare(ExtentsOf(shape));
      bench.Record();
      if (trial_.algorithm.empty()) break;
      algorithms.push_back(trial_.algorithm);
      times.push_back(1e6 * bench.Seconds());
    }
    if (times.empty()) return;
    const auto best = std::ranges::min_element(times) - times.begin();
    Print({{"product", one.name},
           {"width", shape.hidden},
           {"rows", shape.tokens},
           {"tried", times.size()},
           {"first_microseconds", times.front()},
           {"best_microseconds", times[best]},
           {"best", best},
           {"algorithm", algorithms[best]}});
  }

  bool tiny_;
  AlgorithmTrial trial_;
  std::unique_ptr<Backend> gpu_ = MakeCudaBackend({.trial = &trial_});
  std::unique_ptr<Backend> cpu_ =
      MakeCpuBackend(std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, 16));
};

}  // namespace

void Measure(std::string_view group, bool tiny) {
  const size_t index = std::ranges::find(kKernelGroups, group) - kKernelGroups.begin();
  if (index == kKernelGroups.size() && group != kCeilingsGroup && group != kAlgorithmsGroup) {
    throw UserError("--measure names \"{}\"; the groups are {}, {}, {}", group, kCeilingsGroup,
                    fmt::join(kKernelGroups, ", "), kAlgorithmsGroup);
  }
  if (const CudaDevices devices = FindCudaDevices(); devices.bus_ids.empty()) {
    throw UserError("there is no GPU: {}", devices.why_none);
  }
  Measurer measurer(tiny);
  if (group == kCeilingsGroup) return measurer.Ceilings();
  if (group == kAlgorithmsGroup) return measurer.Algorithms();
  measurer.Kernels(kCasesOfGroups.at(index));
}

}  // namespace deeppipe::verdict
