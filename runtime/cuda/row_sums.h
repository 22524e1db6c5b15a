// Completes the sums over rows that give the gradients of biases, gains and gates.
//
// Each block of a kernel sums its own rows, and leaves the result as one row of parts. One later
// launch adds up the parts of many sums. A sum's bits do not depend on when that happens.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/arena.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/function_ref.h"

namespace deeppipe::cuda {

class RowSums {
 public:
  // The sums that one kernel makes, or their parts. Any of them may be left out.
  using Three = std::array<Tensor, 3>;

  // All of its work goes to `stream`.
  explicit RowSums(cudaStream_t stream, std::span<std::byte> memory = {})
      : queue_{stream}, memory_(memory), arena_(memory) {}

  // `launch` queues a kernel that writes `rows` rows of parts for each of `sums`.
  void Add(const Queue& queue, const Three& sums, int rows, FunctionRef<void(const Three&)> launch);
  // Within `operations`, parts wait until their memory is needed. Elsewhere they are added at once.
  void Batch(FunctionRef<void()> operations);

 private:
  bool CanJoinWaiting(const Three& sums, int rows) const;
  void AddWaiting();

  Queue queue_;
  std::span<std::byte> memory_;
  Arena arena_;
  std::vector<PartialSum> waiting_;
  bool batching_ = false;
};

}  // namespace deeppipe::cuda
