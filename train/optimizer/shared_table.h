// Joins the uses of the shared embeddings. The stages of the head own the table's rows, and update
// them as they do any other weights. The plan brings them the look-ups' gradients, and takes their
// new rows to the ranks that have look-ups.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/weights.h"
#include "proto/plan.pb.h"

namespace deeppipe {

class SharedTable {
 public:
  SharedTable(const proto::Plan& plan, int rank, Weights& weights, Backend& backend);

  // What a transfer of the table's rows, or of their gradient, sends or fills.
  std::span<std::byte> MemoryOf(const proto::Action& transfer) const;
  // Adds the look-ups' gradients to the head's, in one order on any layout, and clears them.
  void SumGradients();
  // Copies the rows that this rank owns to its own look-ups.
  void CopyOwnRows();

 private:
  // Those of one stage.
  struct Rows {
    int64_t offset = 0;  // In elements, within the table.
    int64_t count = 0;
    // The rest is set only on the rank that owns them.
    std::span<std::byte> weights;
    float* gradients = nullptr;
    std::vector<float*> by_lookup;  // Where each look-up's gradient of them lies.
  };

  // The part of a whole table of weights or gradients.
  static std::span<std::byte> PartOf(std::span<std::byte> whole, DType dtype, const Rows& rows) {
    return whole.subspan(rows.offset * SizeOf(dtype), rows.count * SizeOf(dtype));
  }

  Parameters& parameters_;
  Backend& backend_;
  std::vector<int> own_lookups_;
  std::map<int, Rows> rows_;  // By stage.
  std::vector<Buffer> inboxes_;
};

}  // namespace deeppipe
