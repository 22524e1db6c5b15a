// Places parameters in one flat buffer, and lists them by name.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/function_ref.h"
#include "runtime/operations.h"

namespace deeppipe {

// The name of the table that `model.share_embeddings` ties.
inline constexpr std::string_view kSharedTableName = "embed_tokens.weight";

// A matrix in the flat buffers.
struct Parameter {
  int64_t first = 0;
  int rows = 0;  // 0 for a parameter that the model lacks.
  int cols = 0;
  // Which of the shared table's gradients this use of it writes. Gradient 0 is the table's own.
  int use = 0;

  int64_t size() const { return int64_t{rows} * cols; }
};

// A tensor as checkpoints and torchscale know it. A fused projection holds several.
struct NamedTensor {
  std::string name;
  std::vector<int64_t> shape;
  // Its elements start as independent normal draws.
  float mean = 0;
  float deviation = 0;
  float lr_scale = 1;  // Multiplies the learning rate.
  int64_t first = 0;   // Set by the layout.

  int64_t size() const { return shape[0] * (shape.size() > 1 ? shape[1] : 1); }
};

// Writes all of a tensor's values.
using TensorSource = FunctionRef<void(const NamedTensor&, std::span<float>)>;

// Writes a tensor's initial values, which depend on the seed, its name and nothing else.
void InitialValues(const NamedTensor& tensor, uint64_t seed, std::span<float> values);

class ParameterLayout {
 public:
  // Places equal tensors end to end, as one matrix, or as one row if they are vectors.
  Parameter Add(std::vector<NamedTensor> tensors);
  // As Add, for the shared table, which only the first call places.
  Parameter AddShared(const NamedTensor& table, int use);

  const std::vector<NamedTensor>& tensors() const { return tensors_; }
  // Every parameter is cut in the same places, whatever else the layout holds.
  const std::vector<Segment>& segments() const { return segments_; }
  const std::optional<Parameter>& shared_table() const { return shared_table_; }
  // In elements, with the gaps that align each parameter.
  int64_t size() const { return size_; }
  // Without the gaps.
  int64_t parameter_count() const { return parameter_count_; }

 private:
  void AddSegments(int64_t first, int64_t end, float lr_scale);

  std::vector<NamedTensor> tensors_;
  std::vector<Segment> segments_;
  std::optional<Parameter> shared_table_;
  int64_t size_ = 0;
  int64_t parameter_count_ = 0;
};

}  // namespace deeppipe
