#include "train/growth.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/config.h"
#include "model/section.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

// Empty for a fresh layer.
std::optional<int64_t> SpreadLayer(int64_t index, int64_t before, int64_t after, bool first_stays) {
  const int64_t old_index = CeilDiv((index + 1) * before, after) - 1;
  if (first_stays && old_index == 0) return index == 0 ? std::optional(old_index) : std::nullopt;
  return (old_index + 1) * after / before - 1 == index ? std::optional(old_index) : std::nullopt;
}

int64_t CopiedLayer(int64_t index, int64_t before, int64_t after) {
  const int64_t runs = CeilDiv(after, before);
  if (runs == 1) return index;
  const int64_t run = CeilDiv((index + 1) * runs, after) - 1;
  const int64_t first = run * after / runs;
  const int64_t length = (run + 1) * after / runs - first;
  return (before - length) * run / (runs - 1) + index - first;
}

// Empty for a tensor of a fresh layer.
std::optional<std::string> OldName(const TensorInfo& tensor, Depth old_depth, const ModelSpec& spec,
                                   bool copies) {
  if (!tensor.layer) return tensor.name;
  const auto [stack, index] = *tensor.layer;
  const int before = old_depth.of(stack);
  const int after = spec.depth.of(stack);
  const std::optional<int64_t> old_index =
      copies ? CopiedLayer(index, before, after)
             : SpreadLayer(index, before, after, spec.scheme(stack).has_own_first_layer);
  if (!old_index) return std::nullopt;
  return tensor.NameIn({stack, static_cast<int>(*old_index)});
}

void FillWithMeanRow(CheckpointReader& checkpoint, const std::string& name, const ModelSpec& old,
                     std::span<float> rows) {
  constexpr int kRowsAtOnce = 4096;
  std::vector<double> sums(old.hidden);
  std::vector<float> block;
  for (int first = 0; first < old.vocabulary; first += kRowsAtOnce) {
    block.resize(sums.size() * std::min(kRowsAtOnce, old.vocabulary - first));
    checkpoint.Read(name, Field::kWeights, int64_t{first} * old.hidden, block);
    for (size_t i = 0; i < block.size(); ++i) sums[i % sums.size()] += block[i];
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = static_cast<float>(sums[i % sums.size()] / old.vocabulary);
  }
}

}  // namespace

void StartFrom(CheckpointReader& checkpoint, const ModelSpec& spec, const proto::TrainConfig& train,
               Weights& weights) {
  const ModelSpec old = SpecOf(checkpoint.manifest().config());
  const bool copies =
      ChoiceOf<proto::TrainConfig::Growth>(train.growth()) == proto::TrainConfig::COPY;
  std::set<std::pair<std::string, bool>> fits;
  for (const TensorTable table = WholeTable(old); const TensorInfo& tensor : table.tensors())
    fits.emplace(tensor.name, tensor.makes_logits);
  weights.Set([&](const TensorInfo& tensor, std::span<float> values) {
    std::optional<std::string> name = OldName(tensor, old.depth, spec, copies);
    // A first layer may lack a norm, and the last norm's signs suit only the head.
    if (name && tensor.layer && !fits.contains({*name, tensor.makes_logits})) name.reset();
    if (!name && tensor.grows_from_zero) {
      std::ranges::fill(values, 0);
      return;
    }
    const bool is_table = tensor.role == Role::kEmbeddings;
    const int64_t old_end = is_table ? int64_t{old.vocabulary} * old.hidden : tensor.size();
    const size_t kept = name ? std::clamp<int64_t>(old_end - tensor.offset, 0, tensor.size()) : 0;
    if (kept < values.size()) {
      is_table&& checkpoint.manifest().spm_model().empty()
          ? FillWithMeanRow(checkpoint, tensor.name, old, values.subspan(kept))
          : InitialValues(tensor, train.seed(), values);
    }
    if (kept > 0) checkpoint.Read(*name, Field::kWeights, tensor.offset, values.first(kept));
  });
}

}  // namespace deeppipe
