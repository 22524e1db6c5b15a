#include "engine/device.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <fstream>

#include "parallel/comm/gpu_choice.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

constexpr std::string_view kOpening = "the devices to open";

// How many ranks of this host give the same `resource`, this one included.
int Sharers(World& world, const std::string& resource) {
  const std::string key = world.host(world.rank()) + "\n" + resource;
  return static_cast<int>(std::ranges::count(world.AllGather(key, kOpening), key));
}

bool OnAllRanks(World& world, bool holds) { return !world.FirstRank(!holds, kOpening); }

// A container often sees every core of its host, but may use only a few at a time.
int CoresInQuota() {
  double quota = 0;
  double period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return period > 0 ? static_cast<int>(std::ceil(quota / period)) : CPU_SETSIZE;
}

// Where SLURM does not bind tasks, they too see every core.
int CoresFromSlurm() {
  const char* cores = std::getenv("SLURM_CPUS_ON_NODE");
  return cores != nullptr ? std::atoi(cores) : CPU_SETSIZE;
}

bool SlurmGaveGpus() {
  return std::ranges::any_of(std::array{"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"}, [](const char* name) {
    const char* gpus = std::getenv(name);
    return gpus != nullptr && *gpus != '\0';
  });
}

int ShareOfCores(World& world) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof(cores), &cores);
  const int by_affinity =
      CPU_COUNT(&cores) / Sharers(world, {reinterpret_cast<const char*>(&cores), sizeof(cores)});
  const int by_grant = std::min(CoresInQuota(), CoresFromSlurm()) / Sharers(world, "");
  return std::max(1, std::min(by_affinity, by_grant));
}

}  // namespace

int64_t Device::UsedBytes() const {
  if (is_gpu) return free_at_start - backend->FreeBytes();
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

GpuUse GpuUseOf(const proto::RuntimeConfig& runtime) {
  switch (ChoiceOf<proto::RuntimeConfig::Device>(runtime.device())) {
    case proto::RuntimeConfig::CPU:
      return GpuUse::kNever;
    case proto::RuntimeConfig::CUDA:
      return GpuUse::kRequired;
    case proto::RuntimeConfig::AUTO:
      break;
  }
  return GpuUse::kIfPresent;
}

bool RunsOnGpus(World& world, const proto::RuntimeConfig& runtime) {
  const GpuUse use = GpuUseOf(runtime);
  CudaDevices gpus;
  world.Together(
      [&] {
        if (use != GpuUse::kNever) gpus = FindCudaDevices();
        if (use == GpuUse::kRequired && gpus.bus_ids.empty()) {
          throw UserError("runtime.device=cuda, but there is no GPU: {}. Use runtime.device=cpu",
                          gpus.why_none);
        }
        if (use == GpuUse::kIfPresent && gpus.bus_ids.empty() && SlurmGaveGpus()) {
          throw UserError(
              "SLURM gave this job GPUs, but {}. Load CUDA's module or repair this host, or set "
              "runtime.device=cpu",
              gpus.why_none);
        }
      },
      kOpening);
  if (OnAllRanks(world, !gpus.bus_ids.empty())) return true;
  if (!OnAllRanks(world, gpus.bus_ids.empty())) {
    world.Together(
        [&] {
          if (!gpus.bus_ids.empty()) return;
          throw UserError(
              "other ranks have a GPU, but here {}. Repair this host, or set "
              "runtime.device=cpu",
              gpus.why_none);
        },
        kOpening);
  }
  return false;
}

Device OpenDevice(World& world, const proto::RuntimeConfig& runtime) {
  Device device;
  device.is_gpu = RunsOnGpus(world, runtime);
  int sharers = 0;
  if (device.is_gpu) {
    const CudaDevices gpus = FindCudaDevices();
    const CudaOptions options = {.ordinal = ChooseGpu(world, gpus, runtime.share_gpu()),
                                 .graphs = runtime.cuda_graphs()};
    world.Together([&] { device.backend = MakeCudaBackend(options); }, kOpening);
    device.transport = MakeNcclTransport(world, *device.backend);
    sharers = Sharers(world, gpus.bus_ids[options.ordinal]);
  } else {
    const int share = ShareOfCores(world);
    device.threads = runtime.threads() > 0 ? runtime.threads() : share;
    device.backend = MakeCpuBackend(device.threads);
    device.transport = MakeMpiTransport(world, *device.backend);
    sharers = Sharers(world, "");
  }

  device.all_have_bf16 = OnAllRanks(world, device.backend->HasNativeBf16());
  device.descriptions = world.AllGather(device.backend->Describe(), kOpening);
  device.free_at_start = device.backend->FreeBytes();
  int64_t memory = device.free_at_start / sharers;
  if (runtime.memory_gib() > 0) {
    memory = std::min(memory, static_cast<int64_t>(std::ldexp(runtime.memory_gib(), 30)));
  }
  for (const std::string& bytes : world.AllGather(std::to_string(memory), kOpening)) {
    device.memory_bytes.push_back(std::stoll(bytes));
  }
  return device;
}

}  // namespace deeppipe
