#include "model/parameters/parameters.h"

#include <algorithm>
#include <vector>

#include "runtime/bf16.h"

namespace deeppipe {
namespace {

Tensor View(std::byte* flat, DType dtype, const Parameter& parameter) {
  if (parameter.rows == 0) return {};
  return Tensor::Dense(flat + parameter.first * SizeOf(dtype), dtype, parameter.rows,
                       parameter.cols);
}

}  // namespace

Parameters::Parameters(const TensorTable& table, const Options& options, Backend& backend)
    : backend_(backend), precision_(options.precision) {
  const int64_t operand = SizeOf(precision_);
  weights_ = backend.Allocate(table.size() * operand, "weights");
  if (options.gradients) gradients_ = backend.Allocate(table.size() * kFloatBytes, "gradients");
  if (table.lookups().empty()) return;

  const int64_t elements = table.WholeOutput().size();
  const std::optional<int64_t> whole = table.FindOutput(0, elements);
  if (!whole)
    lookup_copy_ = backend.Allocate(elements * operand, "a copy of the shared embeddings");
  lookup_weights_ = whole ? weights_.data() + *whole * operand : lookup_copy_.data();
  if (!options.gradients) return;
  for (const int lookup : table.lookups()) {
    lookup_gradients_[lookup] =
        backend.Allocate(elements * kFloatBytes, "a gradient of the shared embeddings");
  }
}

int64_t Parameters::BytesPerElement(const Options& options) {
  return SizeOf(options.precision) + (options.gradients ? kFloatBytes : 0);
}

Tensor Parameters::Exact(const Parameter& parameter) const {
  Tensor weight = Operand(parameter);
  weight.dtype = DType::kF32;
  return weight;
}

Tensor Parameters::Operand(const Parameter& parameter) const {
  return View(parameter.lookup ? lookup_weights_ : weights_.data(), precision_, parameter);
}

Tensor Parameters::Gradient(const Parameter& parameter) const {
  return View((parameter.lookup ? lookup_gradients_[*parameter.lookup] : gradients_).data(),
              DType::kF32, parameter);
}

void Parameters::Write(const TensorInfo& tensor, std::span<const float> values) {
  Upload(WeightsAt(tensor.first, 0).data(), tensor.exact ? DType::kF32 : precision_, values);
}

void Parameters::WriteLookupCopy(std::span<const float> values) {
  Upload(lookup_copy_.data(), precision_, values);
}

void Parameters::Upload(std::byte* to, DType dtype, std::span<const float> values) {
  std::vector<Bf16> rounded(dtype == DType::kBf16 ? values.size() : 0);
  std::transform(values.begin(), values.begin() + std::ssize(rounded), rounded.begin(),
                 [](float value) { return ToBf16(value); });
  const void* from = rounded.empty() ? static_cast<const void*>(values.data()) : rounded.data();
  backend_.Upload(to, from, std::ssize(values) * SizeOf(dtype));
  backend_.Synchronize();
}

}  // namespace deeppipe
