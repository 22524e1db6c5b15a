// The elements of the flat buffers that one rank updates, with their weights in fp32 and their
// moments.
#pragma once

#include <array>

#include "engine/shards.h"
#include "store/tensor_slices.h"

namespace deeppipe {

struct OwnedState {
  Shard shard;
  float* weights = nullptr;  // Each starts at `shard.first`.
  float* first_moments = nullptr;
  float* second_moments = nullptr;  // These leave out Muon's matrices.
  int64_t second_gap = 0;           // At the shard's start, as Segment has it.
  int64_t second_size = 0;

  // Where a slice of the shard has those three. The last is null for a matrix of Muon's.
  std::array<float*, 3> FieldsOf(const TensorSlice& slice) const {
    const int64_t place = slice.flat() - shard.first;
    const TensorInfo& tensor = *slice.tensor;
    return {weights + place, first_moments + place,
            tensor.muon ? nullptr : second_moments + (place - tensor.second_gap + second_gap)};
  }
};

}  // namespace deeppipe
