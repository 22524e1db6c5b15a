#include "model/parameters/parameters.h"

#include <algorithm>

namespace deeppipe {
namespace {

Tensor View(std::byte* flat, DType dtype, const Parameter& parameter) {
  if (parameter.rows == 0) return {};
  return Tensor::Dense(flat + parameter.first * SizeOf(dtype), dtype, parameter.rows,
                       parameter.cols);
}

}  // namespace

Parameters::Parameters(const TensorTable& table, const Options& options, Backend& backend)
    : backend_(backend) {
  const int64_t f32 = SizeOf(DType::kF32);
  weights_ = backend.Allocate(table.size() * f32, "weights");
  if (options.precision == DType::kBf16) {
    bf16_weights_ = backend.Allocate(table.size() * SizeOf(DType::kBf16), "bf16 weights");
  }
  if (options.gradients) gradients_ = backend.Allocate(table.size() * f32, "gradients");
  if (table.lookups().empty()) return;

  const int64_t elements = table.WholeOutput().size();
  const std::optional<int64_t> whole = table.FindOutput(0, elements);
  if (!whole) lookup_copy_ = backend.Allocate(elements * f32, "a copy of the shared embeddings");
  lookup_weights_ = whole ? weights_.data() + *whole * f32 : lookup_copy_.data();
  if (!options.gradients) return;
  for (const int lookup : table.lookups()) {
    lookup_gradients_[lookup] =
        backend.Allocate(elements * f32, "a gradient of the shared embeddings");
  }
}

int64_t Parameters::BytesPerElement(const Options& options) {
  return SizeOf(DType::kF32) * (options.gradients ? 2 : 1) +
         (options.precision == DType::kBf16 ? SizeOf(DType::kBf16) : 0);
}

Tensor Parameters::Weight(const Parameter& parameter) const {
  return View(parameter.lookup ? lookup_weights_ : weights_.data(), DType::kF32, parameter);
}

Tensor Parameters::Operand(const Parameter& parameter) const {
  if (bf16_weights_.data() == nullptr) return Weight(parameter);
  return View(bf16_weights_.data(), DType::kBf16, parameter);
}

Tensor Parameters::Gradient(const Parameter& parameter) const {
  return View((parameter.lookup ? lookup_gradients_[*parameter.lookup] : gradients_).data(),
              DType::kF32, parameter);
}

void Parameters::Refresh(int64_t first, int64_t count) {
  if (bf16_weights() == nullptr) return;
  constexpr int64_t kLongestRow = 1 << 30;
  for (int64_t done = 0; done < count; done += kLongestRow) {
    const Parameter piece = {first + done, 1,
                             static_cast<int>(std::min(kLongestRow, count - done))};
    backend_.Convert(Operand(piece), Weight(piece));
  }
}

}  // namespace deeppipe
