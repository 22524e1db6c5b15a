#include "engine/weights.h"

#include <algorithm>
#include <deque>
#include <future>
#include <utility>

#include "parallel/plan/shards.h"
#include "runtime/arena.h"
#include "runtime/work_clock.h"

namespace deeppipe {

Weights::Weights(TensorTable table, std::vector<ParameterGroup> groups,
                 const Parameters::Options& options, Replica replica, Backend& backend)
    : backend_(backend),
      replica_(replica),
      table_(std::move(table)),
      groups_(std::move(groups)),
      parameters_(table_, options, backend) {
  if (!options.gradients) return;
  for (ParameterGroup& group : groups_) {
    group.shards = ShardsOf(table_, group.segments, replica.count);
    group.own =
        group.shards[ReplicaRings(replica.count).FirstShard(replica.index, /*across=*/true)];
  }
  const auto bind = [&](Arena arena) {
    for (ParameterGroup& group : groups_) {
      const Shard& own = group.own;
      group.master = options.precision == DType::kF32
                         ? reinterpret_cast<float*>(parameters_.WeightsAt(own.first, 0).data())
                         : arena.Take<float>(own.size);
    }
    return arena.used();
  };
  if (const int64_t bytes = bind(Arena()); bytes > 0) {
    masters_ = backend.Allocate(bytes, "fp32 weights");
    bind(Arena(masters_.span()));
  }
}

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

void Weights::SetMaster(const TensorInfo& tensor, std::span<const float> values) {
  for (const ParameterGroup& group : groups_) {
    const Shard& own = group.own;
    const int64_t first = std::max(own.first, tensor.first);
    const int64_t end = std::min(own.first + own.size, tensor.first + tensor.size());
    if (first >= end) continue;
    backend_.Upload(group.master + (first - own.first), &values[first - tensor.first],
                    (end - first) * kFloatBytes);
  }
}

void Weights::Set(TensorSource source) {
  std::vector<float> values;
  const auto read = [&](const TensorInfo& tensor) {
    values.resize(tensor.size());
    source(tensor, values);
  };
  for (const TensorInfo& tensor : table_.tensors()) {
    read(tensor);
    if (masters_.size() > 0) SetMaster(tensor, values);
    parameters_.Write(tensor, values);
  }
  if (parameters_.lookup_copy().empty()) return;
  read(table_.WholeOutput());
  parameters_.WriteLookupCopy(values);
}

}  // namespace deeppipe
