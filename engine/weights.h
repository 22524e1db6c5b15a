// The parameters that one rank holds, with the table that names them.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "engine/place.h"
#include "engine/shards.h"
#include "model/parameters/parameters.h"

namespace deeppipe {

// The segments that one stage adds to the table. In training, the constructor of Weights sets the
// rest.
struct ParameterGroup {
  int stage = 0;
  Range segments;
  std::vector<Shard> shards;
  Shard own;
  // The weights of this replica's shard in fp32, which the optimizer updates. In bf16, no other
  // replica has them so.
  float* master = nullptr;
};

class Weights {
 public:
  // Allocates the parameters, which start as zeros.
  Weights(TensorTable table, std::vector<ParameterGroup> groups, const Parameters::Options& options,
          Replica replica, Backend& backend);

  const TensorTable& table() const { return table_; }
  const std::vector<ParameterGroup>& groups() const { return groups_; }
  Replica replica() const { return replica_; }
  const Parameters& parameters() const { return parameters_; }
  Parameters& parameters() { return parameters_; }

  // Asks `source` for each tensor in turn, and for the look-ups' copy of the shared embeddings.
  void Set(TensorSource source);
  // Gives the weights the values that the seed fixes. It draws up to `at_once` tensors at a time,
  // the large ones on threads of their own.
  void Initialise(uint64_t seed, size_t at_once = 1);

 private:
  void SetMaster(const TensorInfo& tensor, std::span<const float> values);

  Backend& backend_;
  Replica replica_;
  TensorTable table_;
  std::vector<ParameterGroup> groups_;
  Parameters parameters_;
  Buffer masters_;  // Empty in fp32, where the model reads the same weights.
};

}  // namespace deeppipe
