#include "engine/weights.h"

#include <algorithm>
#include <deque>
#include <future>

#include "runtime/work_clock.h"

namespace deeppipe {

void Weights::Initialise(uint64_t seed, size_t at_once) {
  std::deque<std::future<std::vector<float>>> drawn;
  auto next = table_.tensors().begin();
  Set([&](const TensorInfo& /*tensor*/, std::span<float> values) {
    for (; drawn.size() < at_once && next != table_.tensors().end(); ++next) {
      const bool apart = at_once > 1 && next->size() >= kMaxSegmentSize;
      drawn.push_back(std::async(apart ? std::launch::async : std::launch::deferred, [next, seed] {
        const WorkingThread working;
        std::vector<float> own(next->size());
        InitialValues(*next, seed, own);
        return own;
      }));
    }
    std::ranges::copy(drawn.front().get(), values.begin());
    drawn.pop_front();
  });
}

void Weights::Set(TensorSource source) {
  std::vector<float> values;
  for (const TensorInfo& tensor : table_.tensors()) {
    values.resize(tensor.size());
    source(tensor, values);
    backend_.Upload(parameters_.weights() + tensor.first, values.data(),
                    tensor.size() * SizeOf(DType::kF32));
    backend_.Synchronize();
  }
  parameters_.Refresh(0, table_.size());
}

}  // namespace deeppipe
