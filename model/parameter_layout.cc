#include "model/parameter_layout.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/arena.h"
#include "runtime/random.h"

namespace deeppipe {

void InitialValues(const NamedTensor& tensor, uint64_t seed, std::span<float> values) {
  std::ranges::fill(values, tensor.mean);
  if (tensor.deviation == 0) return;
  const uint64_t stream = StreamNamed(tensor.name);
  for (size_t first = 0; first < values.size(); first += 4) {
    const std::array<float, 4> normals = RandomNormals(seed, stream, first / 4);
    for (size_t i = 0; i < normals.size() && first + i < values.size(); ++i) {
      values[first + i] += tensor.deviation * normals[i];
    }
  }
}

void ParameterLayout::AddSegments(int64_t first, int64_t end, float lr_scale) {
  for (; first < end; first += kMaxSegmentSize) {
    const auto size = static_cast<int32_t>(std::min<int64_t>(kMaxSegmentSize, end - first));
    segments_.push_back({first, size, lr_scale});
  }
}

Parameter ParameterLayout::Add(std::vector<NamedTensor> tensors) {
  const std::vector<int64_t>& shape = tensors.front().shape;
  const auto length = static_cast<int>(shape[0] * std::ssize(tensors));
  const Parameter parameter = shape.size() == 1
                                  ? Parameter{size_, 1, length}
                                  : Parameter{size_, length, static_cast<int>(shape[1])};
  // Neighbours with one rate share their segments.
  int64_t run_first = size_;
  for (size_t i = 0; i < tensors.size(); ++i) {
    NamedTensor& tensor = tensors[i];
    tensor.first = size_;
    size_ += tensor.size();
    if (i + 1 == tensors.size() || tensors[i + 1].lr_scale != tensor.lr_scale) {
      AddSegments(std::exchange(run_first, size_), size_, tensor.lr_scale);
    }
    tensors_.push_back(std::move(tensor));
  }
  parameter_count_ += parameter.size();
  // The bf16 copy has the same offsets, and must be aligned too.
  size_ = RoundUp(size_, kAlignment / SizeOf(DType::kBf16));
  return parameter;
}

Parameter ParameterLayout::AddShared(const NamedTensor& table, int use) {
  if (!shared_table_) shared_table_ = Add({table});
  Parameter parameter = *shared_table_;
  parameter.use = use;
  return parameter;
}

}  // namespace deeppipe
