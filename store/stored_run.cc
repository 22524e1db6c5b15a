#include "store/stored_run.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace deeppipe {

std::vector<int64_t> StoredRun::Steps() const {
  std::vector<int64_t> steps;
  for (const CheckpointReader& each : readers_) steps.push_back(each.manifest().progress().step());
  return steps;
}

void StoredRun::ReadWeights(const TensorInfo& tensor, std::span<float> values) {
  if (readers_.size() == 1)
    return reader().Read(tensor.name, Field::kWeights, tensor.offset, values);
  std::vector<double> sums(values.size());
  for (CheckpointReader& each : readers_) {
    each.Read(tensor.name, Field::kWeights, tensor.offset, values);
    std::ranges::transform(sums, values, sums.begin(), std::plus());
  }
  std::ranges::transform(sums, values.begin(), [&](double sum) {
    return static_cast<float>(sum / static_cast<double>(readers_.size()));
  });
}

}  // namespace deeppipe
