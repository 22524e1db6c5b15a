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
    Rows& rows = rows_[stage] = {offset, bytes / kFloatBytes};
    offset += rows.count;
    if (plan.stages(stage).rank() != rank) continue;
    const int64_t first = weights.table().FindOutput(rows.offset, rows.count).value();
    rows.weights = parameters_.WeightsAt(first, rows.count);
    rows.gradients = parameters_.gradients() + first;
    for (int lookup = 0; lookup < lookups; ++lookup) {
      const std::span<std::byte> own = parameters_.LookupGradient(lookup);
      if (own.empty()) inboxes_.push_back(backend.Allocate(bytes, "a look-up's gradient"));
      rows.by_lookup.push_back(own.empty() ? inboxes_.back().As<float>()
                                           : reinterpret_cast<float*>(own.data()) + rows.offset);
    }
  }
}

std::span<std::byte> SharedTable::MemoryOf(const proto::Action& transfer) const {
  const Rows& rows = rows_.at(transfer.stage());
  const bool owns = !rows.weights.empty();
  if (transfer.payload() == proto::Action::TIED_WEIGHTS) {
    return owns ? rows.weights : PartOf(parameters_.lookup_copy(), parameters_.precision(), rows);
  }
  const int use = transfer.tied_use();
  return owns ? std::as_writable_bytes(std::span(rows.by_lookup[use], rows.count))
              : PartOf(parameters_.LookupGradient(use), DType::kF32, rows);
}

void SharedTable::SumGradients() {
  for (const auto& [stage, rows] : rows_) {
    for (const float* addend : rows.by_lookup) {
      backend_.Add(rows.gradients, addend, rows.count);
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
    if (rows.weights.empty() || copy.empty()) continue;
    backend_.Copy(PartOf(copy, parameters_.precision(), rows).data(), rows.weights.data(),
                  std::ssize(rows.weights));
  }
}

}  // namespace deeppipe
