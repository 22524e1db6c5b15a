// The parameters that one rank holds, with the table that names them.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "model/parameters/parameters.h"

namespace deeppipe {

// The segments that one stage adds to the table.
struct ParameterGroup {
  int stage = 0;
  Range segments;
};

class Weights {
 public:
  // Allocates the parameters, which start as zeros.
  Weights(TensorTable table, std::vector<ParameterGroup> groups, const Parameters::Options& options,
          Backend& backend)
      : backend_(backend),
        table_(std::move(table)),
        groups_(std::move(groups)),
        parameters_(table_, options, backend) {}

  const TensorTable& table() const { return table_; }
  const std::vector<ParameterGroup>& groups() const { return groups_; }
  const Parameters& parameters() const { return parameters_; }
  Parameters& parameters() { return parameters_; }

  // Asks `source` for each tensor in turn, and for the look-ups' copy of the shared embeddings.
  void Set(TensorSource source);
  // Gives the weights the values that the seed fixes. It draws up to `at_once` tensors at a time,
  // the large ones on threads of their own.
  void Initialise(uint64_t seed, size_t at_once = 1);

 private:
  Backend& backend_;
  TensorTable table_;
  std::vector<ParameterGroup> groups_;
  Parameters parameters_;
};

}  // namespace deeppipe
