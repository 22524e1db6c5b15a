// A model that knows only how common each piece is. Its loss is the baseline that training must
// beat.
#pragma once

#include <vector>

#include "data/examples.h"

namespace deeppipe {

class PieceCounts {
 public:
  // Counts the targets' pieces, each starting from one. A large corpus is sampled evenly, and
  // those of a mixture count by their shares.
  PieceCounts(const Examples& training, int vocabulary);

  // In nats per piece, on the targets that were counted.
  double training_nll() const { return training_nll_; }
  // The same on the targets of other pairs, of which there must be one.
  double Nll(const Examples& examples) const;

 private:
  std::vector<double> nll_;  // By piece.
  double training_nll_ = 0;
};

}  // namespace deeppipe
