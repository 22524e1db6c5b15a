#include "launch/verdict/kernels/bench.h"

#include <algorithm>
#include <cmath>

#include "runtime/bf16.h"

namespace deeppipe::verdict {
namespace {

constexpr int64_t kRotatedBytes = int64_t{512} << 20;
constexpr int64_t kMostCopies = 64;

double ElementOf(const std::byte* data, DType dtype, int64_t index) {
  return dtype == DType::kBf16 ? ToFloat(reinterpret_cast<const Bf16*>(data)[index])
                               : reinterpret_cast<const float*>(data)[index];
}

double RelativeError(const std::byte* actual, const Tensor& expected) {
  double errors = 0;
  double values = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    const double value = ElementOf(expected.data, expected.dtype, i);
    const double error = ElementOf(actual, expected.dtype, i) - value;
    errors += error * error;
    values += value * value;
  }
  return errors == 0 ? 0 : std::sqrt(errors / values);
}

}  // namespace

Bench::Bench(Backends backends, const Case& measured, bool brief)
    : gpu_(backends.gpu),
      cpu_(backends.cpu),
      case_(measured),
      passes_(brief ? 1 : 4),
      replays_(brief ? 1 : 9) {
  case_.bind(counted_);
  const int64_t bytes = counted_.block_bytes();
  const auto copies =
      static_cast<int>(std::clamp<int64_t>(brief ? 0 : kRotatedBytes / bytes, 2, kMostCopies));
  host_ = cpu_.Allocate(bytes, "a kernel's data");
  device_ = gpu_.Allocate((copies + 1) * bytes, "a kernel's data");
  Operands filled(host_.span(), &cpu_);
  case_.bind(filled);
  gpu_.Upload(Copy(copies).data(), host_.data(), bytes);
  gpu_.Synchronize();
  for (int i = 0; i < copies; ++i) {
    Operands copy(Copy(i));
    operations_.push_back(case_.bind(copy));
  }
}

std::span<std::byte> Bench::Copy(int index) const {
  return device_.span().subspan(index * host_.size(), host_.size());
}

void Bench::Restore() {
  const auto copies = static_cast<int>(operations_.size());
  for (int i = 0; i < copies; ++i) gpu_.Copy(Copy(i).data(), Copy(copies).data(), host_.size());
}

std::vector<std::byte> Bench::ResultOfCopy(int index) {
  std::vector<std::byte> result(host_.size());
  operations_[index](gpu_);
  gpu_.Download(result.data(), Copy(index).data(), host_.size());
  gpu_.Synchronize();
  return result;
}

Bench::Check Bench::Compare() {
  Restore();
  const std::vector<std::byte> result = ResultOfCopy(0);
  Check check = {.repeats = ResultOfCopy(1) == result};
  Operands expected(host_.span());
  case_.bind(expected)(cpu_);
  for (const Tensor& output : expected.outputs()) {
    const double error = RelativeError(&result[output.data - host_.data()], output);
    if (std::isnan(error) || error > check.error) check.error = error;
  }
  return check;
}

void Bench::RunAll() {
  gpu_.Replay({.owner = this}, [&] {
    for (int pass = 0; pass < passes_; ++pass) {
      for (const Operation& operation : operations_) operation(gpu_);
    }
  });
}

void Bench::Record() {
  gpu_.Rehearse([&] { RunAll(); });
}

double Bench::Seconds() {
  Record();
  gpu_.ReserveMarks(2);
  std::vector<double> times(replays_);
  for (double& time : times) {
    // An operation that works in place would otherwise drive its data to zero or to infinity.
    Restore();
    gpu_.Mark(0);
    RunAll();
    gpu_.Mark(1);
    gpu_.Synchronize();
    time = gpu_.SecondsBetween(0, 1) / static_cast<double>(passes_ * operations_.size());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace deeppipe::verdict
