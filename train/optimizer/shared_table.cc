#include "train/optimizer/shared_table.h"

namespace deeppipe {

SharedTable::SharedTable(const proto::Plan& plan, int rank, Weights& weights, Backend& backend)
    : parameters_(weights.parameters()),
      backend_(backend),
      own_lookups_(weights.table().lookups()) {
  int lookups = 0;
  for (const proto::Stage& stage : plan.stages()) lookups += stage.tied_uses();
  int64_t offset = 0;
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    const int64_t bytes = plan.stages(stage).tied_bytes();
    if (bytes == 0) continue;
    Rows& rows = rows_[stage] = {offset, bytes};
    offset += bytes;
    if (plan.stages(stage).rank() != rank) continue;
    const int64_t first =
        weights.table().FindOutput(rows.offset / kFloatBytes, bytes / kFloatBytes).value();
    rows.weights = parameters_.weights() + first;
    rows.gradients = parameters_.gradients() + first;
    for (int lookup = 0; lookup < lookups; ++lookup) {
      const std::span<std::byte> own = parameters_.LookupGradient(lookup);
      if (own.empty()) inboxes_.push_back(backend.Allocate(bytes, "a look-up's gradient"));
      rows.by_lookup.push_back(own.empty() ? inboxes_.back().As<float>()
                                           : reinterpret_cast<float*>(&own[rows.offset]));
    }
  }
}

std::span<std::byte> SharedTable::MemoryOf(const proto::Action& transfer) const {
  const Rows& rows = rows_.at(transfer.stage());
  const bool gradient = transfer.payload() == proto::Action::TIED_GRADIENT;
  if (rows.weights == nullptr) {
    return (gradient ? parameters_.LookupGradient(transfer.tied_use()) : parameters_.lookup_copy())
        .subspan(rows.offset, rows.bytes);
  }
  float* values = gradient ? rows.by_lookup[transfer.tied_use()] : rows.weights;
  return std::as_writable_bytes(std::span(values, rows.bytes / kFloatBytes));
}

void SharedTable::SumGradients() {
  for (const auto& [stage, rows] : rows_) {
    for (const float* addend : rows.by_lookup) {
      backend_.Add(rows.gradients, addend, rows.bytes / kFloatBytes);
    }
  }
  for (const int lookup : own_lookups_) {
    const std::span<std::byte> gradient = parameters_.LookupGradient(lookup);
    backend_.Fill(gradient.data(), 0, std::ssize(gradient));
  }
}

void SharedTable::CopyOwnRows() {
  const std::span<std::byte> copy = parameters_.lookup_copy();
  for (const auto& [stage, rows] : rows_) {
    if (rows.weights == nullptr || copy.empty()) continue;
    backend_.Copy(&copy[rows.offset], rows.weights, rows.bytes);
  }
}

}  // namespace deeppipe
