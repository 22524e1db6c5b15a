#include "tests/cuda/doubles/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "tests/cuda/doubles/memory.h"
#include "tests/cuda/doubles/require.h"

namespace deeppipe::doubles {
namespace {

constexpr size_t kStreamCapacity = 1024;
constexpr size_t kSharedBytesByDefault = 48 << 10;
constexpr size_t kMaxSharedBytes = 99 << 10;  // The least of any GPU from sm_80 on.

struct Device {
  ~Device() {
    if (counts.allocations == 0) return;
    fmt::print(stderr,
               "doubles: allocations={} synchronisations={} captures={} graph_launches={} "
               "kernel_loads={} loose_kernels={} ranges={} own_kernels={} products={}\n",
               counts.allocations, counts.synchronisations, counts.captures, counts.graph_launches,
               counts.kernel_loads, counts.loose_kernels, counts.ranges, counts.own_kernels,
               counts.products);
  }

  std::thread::id owner = std::this_thread::get_id();
  std::vector<cudaStream_t> streams;  // The favourite first.
  std::mt19937 random;
  std::set<const void*> loaded;
  std::map<const void*, size_t> allowed_shared_bytes;
  Counts counts;
  std::mutex blocked;
};

Device& State() {
  static Device device;
  return device;
}

bool RunOneTask() {
  return std::ranges::any_of(State().streams, [](cudaStream_t stream) {
    if (stream->tasks.empty() || !stream->tasks.front()()) return false;
    stream->tasks.pop_front();
    return true;
  });
}

void Block(const std::function<bool()>& done) {
  const std::scoped_lock lock(State().blocked);
  while (!Advance(done)) std::this_thread::yield();
}

bool IsValid(const simt::Shape& shape, size_t allowed_shared_bytes) {
  constexpr unsigned kMaxThreads = 1024;
  constexpr unsigned kMaxGridHeight = 65535;
  const dim3& blocks = shape.blocks;
  return std::min({blocks.x, blocks.y, blocks.z, shape.threads.x}) > 0 &&
         std::max(blocks.y, blocks.z) <= kMaxGridHeight && shape.threads.x <= kMaxThreads &&
         shape.shared_bytes <= allowed_shared_bytes;
}

}  // namespace

void EnterDriver() {
  if (std::getenv("DOUBLES_LOCK_DRIVER") != nullptr) const std::scoped_lock lock(State().blocked);
}

cudaStream_t CreateStream() { return State().streams.emplace_back(new CUstream_st); }

void DestroyStream(cudaStream_t stream) {
  Require(std::erase(State().streams, stream) == 1, "a stream was destroyed twice");
  delete stream;
}

bool IsCapturing() {
  return std::ranges::any_of(State().streams,
                             [](cudaStream_t stream) { return stream->capture != nullptr; });
}

void EndCapture() {
  for (cudaStream_t stream : State().streams) stream->capture = nullptr;
}

void Enqueue(cudaStream_t stream, Task task) {
  Require(std::ranges::count(State().streams, stream) == 1, "work went to an unknown stream");
  if (stream->capture) {
    stream->capture->branches[stream->branch].push_back({std::move(task)});
    return;
  }
  Require(!IsCapturing(), "work went to a stream outside the graph that is being captured");
  Block([&] { return stream->tasks.size() < kStreamCapacity; });
  stream->tasks.push_back(std::move(task));
}

void EnqueueWork(cudaStream_t stream, std::function<void()> work) {
  Enqueue(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

bool Advance(const std::function<bool()>& done) {
  if (done() || std::this_thread::get_id() != State().owner) return done();
  const DeviceAccess access;
  while (!done() && RunOneTask()) {
  }
  return done();
}

void Drain(cudaStream_t stream) {
  Require(!IsCapturing(), "the host waited while capturing a graph");
  ++Count().synchronisations;
  Block([&] { return stream->tasks.empty(); });
  std::ranges::shuffle(State().streams, State().random);
}

void DrainAll() {
  for (cudaStream_t stream : State().streams) Block([&] { return stream->tasks.empty(); });
}

cudaError_t LaunchKernel(const void* kernel, const simt::Shape& shape, cudaStream_t stream,
                         std::function<void()> thread) {
  const auto& allowed = State().allowed_shared_bytes;
  if (!IsValid(shape, allowed.contains(kernel) ? allowed.at(kernel) : kSharedBytesByDefault)) {
    return cudaErrorInvalidConfiguration;
  }
  if (State().loaded.insert(kernel).second) {
    ++Count().kernel_loads;
    DrainAll();
  }
  if (!IsCapturing()) ++Count().loose_kernels;
  EnqueueWork(stream, [shape, thread = std::move(thread)] {
    ++Count().own_kernels;
    simt::RunGrid(shape, thread);
  });
  return cudaSuccess;
}

void AllowSharedBytes(const void* kernel, size_t bytes) {
  Require(bytes <= kMaxSharedBytes, "a kernel asks for more shared memory than some GPUs have");
  State().allowed_shared_bytes[kernel] = bytes;
}

Counts& Count() { return State().counts; }

}  // namespace deeppipe::doubles

bool CUgraph_st::IsJoined() const {
  std::vector<size_t> awaited(branches.size());
  for (const Step& step : branches[0]) {
    if (!step.task) awaited[step.after.branch] = step.after.steps;
  }
  for (size_t branch = 1; branch < branches.size(); ++branch) {
    if (awaited[branch] != branches[branch].size()) return false;
  }
  return true;
}

void CUgraph_st::Run(int64_t turn) const {
  std::vector<size_t> done(branches.size());
  const auto advance = [&](size_t branch) {
    if (done[branch] == branches[branch].size()) return false;
    const Step& step = branches[branch][done[branch]];
    if (!step.task && done[step.after.branch] < step.after.steps) return false;
    deeppipe::doubles::Require(!step.task || step.task(), "a graph waits for something outside it");
    ++done[branch];
    return true;
  };
  for (size_t tick = 0; done[0] < branches[0].size(); ++tick) {
    size_t branch = turn % 3 == 2 ? tick : turn % 3;
    while (!advance(branch % branches.size())) ++branch;
  }
}
