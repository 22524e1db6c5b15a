#include "tests/runtime/suite/device.h"

#include <fmt/format.h>

#include <utility>

#include "runtime/bf16.h"

namespace deeppipe::suite {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr std::byte kUntouched{0xFF};

constexpr double kDenormal = 0x1p-120;

int64_t GuardedBytes(const Tensor& tensor) {
  return int64_t{tensor.rows} * tensor.stride * SizeOf(tensor.dtype) + kGuardBytes;
}

// The same layout, over a copy on the host.
Tensor Over(Tensor tensor, std::vector<std::byte>& bytes) {
  tensor.data = bytes.data();
  return tensor;
}

}  // namespace

Device::Device(std::unique_ptr<Backend> backend, const Extents& extents)
    : backend_(std::move(backend)) {
  backend_->Prepare(extents);
}

Tensor Device::Blank(DType dtype, int rows, int cols, int gap) {
  Tensor tensor = {.dtype = dtype, .rows = rows, .cols = cols, .stride = cols + gap};
  const std::vector<std::byte> bytes(GuardedBytes(tensor), kUntouched);
  tensor.data = Put(bytes);
  return tensor;
}

Tensor Device::Random(DType dtype, int rows, int cols, double deviation, int gap) {
  std::normal_distribution<double> normal(0, deviation);
  Values values(rows, cols);
  for (Real& element : values.elements) element = normal(random_);
  const Tensor tensor = Blank(dtype, rows, cols, gap);
  Write(tensor, values);
  return tensor;
}

void Device::Write(const Tensor& tensor, const Values& values) {
  std::vector<std::byte> bytes(GuardedBytes(tensor), kUntouched);
  const Tensor host = Over(tensor, bytes);
  for (int row = 0; row < host.rows; ++row) {
    for (int col = 0; col < host.cols; ++col) {
      const auto value = static_cast<float>(values(row, col).value);
      if (host.dtype == DType::kBf16) {
        host.Row<Bf16>(row)[col] = ToBf16(value);
      } else {
        host.Row<float>(row)[col] = value;
      }
    }
  }
  backend_->Upload(tensor.data, bytes.data(), std::ssize(bytes));
  backend_->Synchronize();
}

Values Device::Read(const Tensor& tensor) {
  if (!tensor) return {};
  std::vector<std::byte> bytes = ReadBytes(tensor);
  const Tensor host = Over(tensor, bytes);
  Values values(host.rows, host.cols);
  for (int row = 0; row < host.rows; ++row) {
    for (int col = 0; col < host.cols; ++col) {
      values(row, col) = host.dtype == DType::kBf16 ? ToFloat(host.Row<Bf16>(row)[col])
                                                    : host.Row<float>(row)[col];
    }
  }
  return values;
}

Dropout Device::MakeDropout(double rate) {
  constexpr uint32_t kSite = 17;
  return rate == 0 ? Dropout() : Dropout::WithRate(rate, Put(std::vector{kHeader}), kSite);
}

std::string Device::Mismatch(const Tensor& actual, const Values& expected) {
  const Values values = Read(actual);

  for (int row = 0; row < values.rows; ++row) {
    for (int col = 0; col < values.cols; ++col) {
      const Real want = expected(row, col);
      const double got = values(row, col).value;
      const double tolerance = kF32Error * Rounded(want, actual.dtype).magnitude + kDenormal;
      if (std::abs(got - want.value) <= tolerance) continue;
      return fmt::format("[{}, {}] of [{}, {}] is {}, not within {:.3} of {}", row, col,
                         values.rows, values.cols, got, tolerance, want.value);
    }
  }
  if (!actual) return "";
  const std::vector<std::byte> bytes = ReadBytes(actual);
  for (int64_t i = 0; i < std::ssize(bytes); ++i) {
    const int64_t element = i / SizeOf(actual.dtype);
    const bool inside =
        element / actual.stride < actual.rows && element % actual.stride < actual.cols;
    if (!inside && bytes[i] != kUntouched) return fmt::format("a stray write at byte {}", i);
  }
  return "";
}

std::vector<std::byte> Device::Snapshot() {
  std::vector<std::byte> all;
  for (const Buffer& buffer : buffers_) {
    const std::vector<std::byte> bytes = Get(buffer.data(), buffer.size());
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
  return all;
}

std::byte* Device::PutBytes(const void* host, size_t bytes) {
  const auto size = static_cast<int64_t>(bytes);
  std::byte* data = buffers_.emplace_back(backend_->Allocate(size, "a test's data")).data();
  backend_->Upload(data, host, size);
  backend_->Synchronize();
  return data;
}

std::vector<std::byte> Device::ReadBytes(const Tensor& tensor) {
  return Get(tensor.data, GuardedBytes(tensor));
}

}  // namespace deeppipe::suite
