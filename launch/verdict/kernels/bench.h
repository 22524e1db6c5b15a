// Runs one operation on a GPU, to check it against the CPU and to time it.
#pragma once

#include <vector>

#include "launch/verdict/kernels/operands.h"

namespace deeppipe::verdict {

// Both back ends must be prepared for the case's shapes.
class Bench {
 public:
  struct Backends {
    Backend& gpu;
    Backend& cpu;
  };
  // With `brief`, a time rests on one run.
  Bench(Backends backends, const Case& measured, bool brief);

  int64_t traffic_bytes() const { return counted_.traffic_bytes(); }

  struct Check {
    double error = 0;      // The largest of any output, relative to its norm on the CPU.
    bool repeats = false;  // Whether runs at two addresses gave equal bits.
  };
  Check Compare();

  // Records a graph whose runs rotate through copies of the data, which together exceed the L2
  // cache. It runs nothing.
  void Record();
  // Of one run, as the median over several replays of that graph.
  double Seconds();

 private:
  std::span<std::byte> Copy(int index) const;
  void Restore();
  void RunAll();
  std::vector<std::byte> ResultOfCopy(int index);

  Backend& gpu_;
  Backend& cpu_;
  const Case& case_;
  int passes_;  // Over all copies, in one replay.
  int replays_;
  Operands counted_;
  Buffer host_;
  Buffer device_;                      // The copies, and then one that stays as it was filled.
  std::vector<Operation> operations_;  // By copy.
};

}  // namespace deeppipe::verdict
