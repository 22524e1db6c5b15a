#include "engine/weights.h"

#include <algorithm>
#include <deque>
#include <future>

#include "runtime/work_clock.h"

namespace deeppipe {

void Weights::Initialise(uint64_t seed, size_t at_once) {
  std::deque<std::future<std::vector<float>>> drawn;
  const std::vector<TensorInfo>& tensors = table_.tensors();
  auto next = tensors.begin();
  Set([&](const TensorInfo& tensor, std::span<float> values) {
    for (; drawn.size() < at_once && next != tensors.end(); ++next) {
      const bool apart = at_once > 1 && next->size() >= kMaxSegmentSize;
      drawn.push_back(std::async(apart ? std::launch::async : std::launch::deferred, [next, seed] {
        const WorkingThread working;
        std::vector<float> own(next->size());
        InitialValues(*next, seed, own);
        return own;
      }));
    }
    // The look-ups' copy comes last, and is not in the table.
    if (drawn.empty()) return InitialValues(tensor, seed, values);
    std::ranges::copy(drawn.front().get(), values.begin());
    drawn.pop_front();
  });
}

void Weights::Set(TensorSource source) {
  std::vector<float> values;
  const auto set = [&](const TensorInfo& tensor, void* to) {
    values.resize(tensor.size());
    source(tensor, values);
    backend_.Upload(to, values.data(), tensor.size() * kFloatBytes);
    backend_.Synchronize();
  };
  for (const TensorInfo& tensor : table_.tensors())
    set(tensor, parameters_.weights() + tensor.first);
  if (const std::span copy = parameters_.lookup_copy(); !copy.empty()) {
    set(table_.WholeOutput(), copy.data());
  }
  parameters_.Refresh(0, table_.size());
}

}  // namespace deeppipe
