// A strict double of the CUDA runtime. It has eight GPUs, and honours CUDA_VISIBLE_DEVICES.
#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <sstream>
#include <utility>

#include "tests/cuda/doubles/device.h"
#include "tests/cuda/doubles/memory.h"
#include "tests/cuda/doubles/require.h"

namespace deeppipe::doubles {
namespace {

// One use of cudaEventRecord. A wait refers to the use that came last before it.
struct Recording {
  std::atomic<bool> reached = false;
  std::chrono::steady_clock::time_point time;
};

std::atomic<int> current_ordinal = -1;

std::vector<std::string> VisibleBusIds() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible == nullptr ? "0,1,2,3,4,5,6,7" : visible);
  std::vector<std::string> bus_ids;
  for (std::string gpu; std::getline(list, gpu, ',');) bus_ids.push_back("0000:0" + gpu + ":00.0");
  return bus_ids;
}

cudaError_t Allocated(void** result, void* data) {
  Require(current_ordinal >= 0, "memory was allocated before cudaSetDevice");
  Require(!IsCapturing(), "memory was allocated while capturing a graph");
  ++Count().allocations;
  *result = data;
  return data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

}  // namespace

std::string CurrentBusId() { return VisibleBusIds().at(current_ordinal); }

}  // namespace deeppipe::doubles

// NOLINTBEGIN(readability-*,google-build-using-namespace): CUDA's names.
using namespace deeppipe::doubles;

struct CUevent_st {
  bool timed;
  std::shared_ptr<Recording> last;
  // If it was last recorded in a capture.
  std::shared_ptr<CUgraph_st> graph;
  CUgraph_st::Place place;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  void* memory = nullptr;
  bool uploaded = false;
};

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "invalid use";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  if (VisibleBusIds().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(VisibleBusIds().size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  EnterDriver();
  if (ordinal < 0 || ordinal >= std::ssize(VisibleBusIds())) return cudaErrorInvalidDevice;
  const int before = current_ordinal.exchange(ordinal);
  Require(before < 0 || before == ordinal, "one process opened two GPUs");
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int ordinal) {
  std::snprintf(text, length, "%s", VisibleBusIds().at(ordinal).c_str());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*ordinal*/) {
  *properties = {.name = "test double", .major = 9, .multiProcessorCount = 132};
  if (const char* name = std::getenv("DOUBLES_GPU_NAME")) {
    std::snprintf(properties->name, sizeof(properties->name), "%s", name);
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  Require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, "an unknown kernel attribute");
  AllowSharedBytes(kernel, value);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return Allocated(data, AllocateDevice(bytes)); }

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return Allocated(data, AllocatePinned(bytes));
}

cudaError_t cudaFree(void* data) {
  Require(!IsCapturing(), "memory was freed while capturing a graph");
  DrainAll();
  FreeDevice(data);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  DrainAll();
  FreePinned(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = FreeDeviceBytes();
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream) {
  Require(IsDevice(data, bytes), "cudaMemsetAsync outside device memory");
  EnqueueWork(stream, [=] { FillDevice(data, byte, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Require(IsDevice(to, bytes) == (kind != cudaMemcpyDeviceToHost) &&
              IsDevice(from, bytes) == (kind != cudaMemcpyHostToDevice),
          "cudaMemcpyAsync's pointers contradict its direction, or overrun their blocks");
  Require(kind == cudaMemcpyDeviceToDevice || !IsCapturing(), "a graph holds a host address");
  EnqueueWork(stream, [=] { std::memcpy(to, from, bytes); });
  // A copy from or to pageable memory may wait for the stream.
  if (kind != cudaMemcpyDeviceToDevice && !IsPinned(to, bytes) && !IsPinned(from, bytes)) {
    Drain(stream);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  Require(current_ordinal >= 0, "a stream was made before cudaSetDevice");
  Require(flags == cudaStreamNonBlocking, "a stream would wait for the default stream");
  *stream = CreateStream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  DestroyStream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Drain(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ++Count().allocations;
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->graph = stream->capture;
  if (event->graph) {
    Require(!event->timed, "a time was marked inside a graph");
    event->last = nullptr;
    event->place = {stream->branch, event->graph->branches[stream->branch].size()};
    return cudaSuccess;
  }
  event->last = std::make_shared<Recording>();
  EnqueueWork(stream, [recording = event->last] {
    recording->time = std::chrono::steady_clock::now();
    recording->reached = true;
  });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Require(flags == 0 && IsCapturing() == (event->graph != nullptr),
          "a wait crosses the edge of a graph");
  if (event->graph) {
    if (!stream->capture) {
      stream->capture = event->graph;
      stream->branch = event->graph->branches.size();
      event->graph->branches.emplace_back();
    }
    Require(stream->capture == event->graph, "a graph waits for an event of another");
    event->graph->branches[stream->branch].push_back({.after = event->place});
    return cudaSuccess;
  }
  Require(event->last != nullptr, "a wait for an event that was never recorded does nothing");
  Enqueue(stream, [recording = event->last] { return recording->reached.load(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Require(event->last != nullptr, "an event that was never recorded counts as reached");
  return Advance([&] { return event->last->reached.load(); }) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  for (cudaEvent_t event : {first, second}) {
    if (!event->timed || event->last == nullptr) return cudaErrorInvalidResourceHandle;
    if (!event->last->reached) return cudaErrorNotReady;
  }
  *milliseconds =
      std::chrono::duration<float, std::milli>(second->last->time - first->last->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream->capture) return cudaErrorIllegalState;
  ++Count().captures;
  stream->capture = std::make_shared<CUgraph_st>();
  stream->capture->branches.emplace_back();
  stream->branch = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!stream->capture) return cudaErrorIllegalState;
  if (stream->branch != 0) return cudaErrorStreamCaptureUnmatched;
  *graph = stream->capture->IsJoined() ? new CUgraph_st(std::move(*stream->capture)) : nullptr;
  EndCapture();
  return *graph == nullptr ? cudaErrorStreamCaptureUnjoined : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  // Drivers before 550 take 64 KiB of the GPU for each node.
  size_t bytes = 1;
  for (const auto& branch : graph->branches) bytes += branch.size() << 16;
  void* memory = nullptr;
  if (const cudaError_t status = cudaMalloc(&memory, bytes); status != cudaSuccess) return status;
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph), memory};
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  executable->uploaded = true;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Require(!IsCapturing(), "a graph was launched while capturing a graph");
  if (!std::exchange(executable->uploaded, true)) ++Count().allocations;
  EnqueueWork(stream,
              [graph = executable->graph, turn = Count().graph_launches++] { graph->Run(turn); });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  FreeDevice(executable->memory);
  delete executable;
  return cudaSuccess;
}

// Linked with --wrap, so that ranks on one machine can pose as several hosts.
extern "C" int __real_gethostname(char* name, size_t length);
extern "C" int __wrap_gethostname(char* name, size_t length) {
  const char* host = std::getenv("DOUBLES_HOST");
  if (host == nullptr) return __real_gethostname(name, length);
  std::snprintf(name, length, "%s", host);
  return 0;
}
// NOLINTEND(readability-*,google-build-using-namespace)
