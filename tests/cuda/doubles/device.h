// A stand-in for a GPU, whose streams run their work only when the host waits for it.
//
// It runs one stream as far ahead of the others as their events allow, and picks that stream anew
// at each synchronisation. A missing event therefore changes the results.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/cuda/shim/simt.h"

namespace deeppipe::doubles {

// Called again and again until it returns true, which says that it has ended.
using Task = std::function<bool()>;

}  // namespace deeppipe::doubles

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
// A branch for each stream that took part in the capture. The first is the one that began it.
struct CUgraph_st {
  struct Place {
    size_t branch = 0;
    size_t steps = 0;
  };
  struct Step {
    deeppipe::doubles::Task task;  // If there is none, the step waits for `after`.
    Place after;
  };
  std::vector<std::vector<Step>> branches;

  // Whether the first branch waits for the end of every other.
  bool IsJoined() const;
  // By `turn`, the other branches run as late as they may, as early, or step for step.
  void Run(int64_t turn) const;
};

struct CUstream_st {
  std::deque<deeppipe::doubles::Task> tasks;
  std::shared_ptr<CUgraph_st> capture;
  size_t branch = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace deeppipe::doubles {

cudaStream_t CreateStream();
void DestroyStream(cudaStream_t stream);
bool IsCapturing();
void EndCapture();

// Adds to the stream, or to the graph that it is capturing. As the driver does, it blocks when the
// stream is full.
void Enqueue(cudaStream_t stream, Task task);
void EnqueueWork(cudaStream_t stream, std::function<void()> work);

// Runs tasks until `done` holds or none can run, and returns `done()`. On any thread but the one
// that made the streams it runs nothing.
bool Advance(const std::function<bool()>& done);
void Drain(cudaStream_t stream);
// With DOUBLES_LOCK_DRIVER set, a blocked thread blocks the calls of all others.
void EnterDriver();
void DrainAll();

// A kernel's first launch or capture loads it, which drains the device.
cudaError_t LaunchKernel(const void* kernel, const simt::Shape& shape, cudaStream_t stream,
                         std::function<void()> thread);
void AllowSharedBytes(const void* kernel, size_t bytes);

// Of the GPU that the process has chosen.
std::string CurrentBusId();

// When the process ends, it prints these to standard error.
struct Counts {
  int64_t allocations = 0;
  int64_t synchronisations = 0;
  int64_t captures = 0;
  int64_t graph_launches = 0;
  int64_t kernel_loads = 0;
  int64_t loose_kernels = 0;  // Launched outside a graph.
  int64_t ranges = 0;
  // Those that have run, in a graph or not.
  int64_t own_kernels = 0;
  int64_t products = 0;
};
Counts& Count();

}  // namespace deeppipe::doubles
