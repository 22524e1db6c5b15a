#include "runtime/cuda/row_sums.h"

#include <glog/logging.h>

#include <algorithm>

namespace deeppipe::cuda {

void RowSums::Add(const Queue& queue, const Three& sums, int rows,
                  FunctionRef<void(const Three&)> launch) {
  CHECK(queue.stream == queue_.stream) << "a sum over rows was made on a graph's side branch";
  if (!CanJoinWaiting(sums, rows)) AddWaiting();
  Three parts;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!sums[i]) continue;
    parts[i] = arena_.Take(DType::kF32, rows, sums[i].cols);
    waiting_.push_back({sums[i].Row<float>(), parts[i].Row<float>(), rows, sums[i].cols});
  }
  launch(parts);
  if (!batching_) AddWaiting();
}

void RowSums::Batch(FunctionRef<void()> operations) {
  batching_ = true;
  try {
    operations();
  } catch (...) {
    *this = RowSums(queue_.stream, memory_);
    throw;
  }
  batching_ = false;
  AddWaiting();
}

// Two additions into one sum would race within a launch.
bool RowSums::CanJoinWaiting(const Three& sums, int rows) const {
  Arena counter;
  for (const Tensor& sum : sums) {
    if (std::ranges::count(waiting_, sum.Row<float>(), &PartialSum::sum) > 0) return false;
    counter.Take(DType::kF32, rows, sum.cols);
  }
  return waiting_.size() + sums.size() <= kMaxSumsAtOnce &&
         arena_.used() + counter.used() <= std::ssize(memory_);
}

void RowSums::AddWaiting() {
  AddParts(queue_, waiting_);
  waiting_.clear();
  arena_ = Arena(memory_);
}

}  // namespace deeppipe::cuda
