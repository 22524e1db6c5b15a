#include "train/growth.h"

#include <algorithm>
#include <optional>
#include <string>

#include "model/config.h"

namespace deeppipe {
namespace {

// Empty for a tensor of a fresh layer.
std::optional<std::string> OldName(const TensorInfo& tensor, Depth old_depth, Depth new_depth) {
  if (!tensor.layer) return tensor.name;
  const auto [stack, index] = *tensor.layer;
  const int64_t before = old_depth.of(stack);
  const int64_t after = new_depth.of(stack);
  const int64_t old_index = CeilDiv((index + 1) * before, after) - 1;
  if ((old_index + 1) * after / before - 1 != index) return std::nullopt;
  return tensor.NameIn({stack, static_cast<int>(old_index)});
}

}  // namespace

void StartFrom(CheckpointReader& checkpoint, const ModelSpec& spec, uint64_t seed,
               Weights& weights) {
  const ModelSpec old = SpecOf(checkpoint.manifest().config());
  weights.Set([&](const TensorInfo& tensor, std::span<float> values) {
    const std::optional<std::string> name = OldName(tensor, old.depth, spec.depth);
    if (!name && tensor.ends_branch && spec.scheme(tensor.layer->stack).grows_from_zero) {
      std::ranges::fill(values, 0);
      return;
    }
    const bool is_table = tensor.role == Role::kEmbeddings;
    const int64_t old_end = is_table ? int64_t{old.vocabulary} * old.hidden : tensor.size();
    const size_t kept = name ? std::clamp<int64_t>(old_end - tensor.offset, 0, tensor.size()) : 0;
    if (kept < values.size()) InitialValues(tensor, seed, values);
    if (kept > 0) checkpoint.Read(*name, Field::kWeights, tensor.offset, values.first(kept));
  });
}

}  // namespace deeppipe
