#include "study/sweep/launcher.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "engine/device.h"
#include "runtime/cuda/cuda.h"

namespace deeppipe {
namespace {

// A study that mpirun started keeps to it, since that SLURM may lack PMIx.
bool UsesSrun() {
  return std::getenv("SLURM_JOB_ID") != nullptr && std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr;
}

// If a launcher started this process, a child must not take itself for one of that job's ranks.
bool IsInherited(std::string_view variable) {
  constexpr std::array<std::string_view, 12> kOfThisRank = {
      "PMIX_",          "PMI_",          "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_",
      "OMPI_MCA_orte_", "OMPI_MCA_ess",  "OMPI_MCA_pmix",    "OMPI_APP_",
      "SLURM_STEP",     "SLURM_PROCID=", "SLURM_CPU_BIND",   "SLURM_PMIX_"};
  const bool launched = std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr;
  const auto starts = [&](std::string_view prefix) { return variable.starts_with(prefix); };
  return !launched || std::ranges::none_of(kOfThisRank, starts);
}

}  // namespace

int Launcher::Capacity(const proto::RuntimeConfig& runtime) const {
  if (const char* tasks = std::getenv("SLURM_NTASKS")) return std::max(1, std::atoi(tasks));
  if (world_.size() > 1) return world_.size();
  const auto gpus = GpuUseOf(runtime) == GpuUse::kNever ? 0 : std::ssize(FindCudaDevices().bus_ids);
  if (gpus > 0) return static_cast<int>(gpus);
  proto::RuntimeConfig all_cores;
  all_cores.set_device("cpu");
  return std::max(1, OpenDevice(world_, all_cores).threads / runtime.threads());
}

std::vector<std::string> Launcher::Prefix(int world_size) const {
  if (UsesSrun()) {
    std::vector<std::string> words = {"srun", "--overlap", "--mpi=pmix", "--kill-on-bad-exit",
                                      fmt::format("--ntasks={}", world_size)};
    if (const char* cpus = std::getenv("SLURM_CPUS_PER_TASK")) {
      words.push_back(fmt::format("--cpus-per-task={}", cpus));
    }
    // As few nodes as hold the ranks.
    const char* nodes = std::getenv("SLURM_JOB_NUM_NODES");
    const int64_t needed =
        CeilDiv(int64_t{world_size} * (nodes != nullptr ? std::atoi(nodes) : 1),
                std::getenv("SLURM_NTASKS") != nullptr ? Capacity({}) : world_size);
    words.push_back(fmt::format("--nodes={}", std::clamp<int64_t>(needed, 1, world_size)));
    return words;
  }
  std::vector<std::string> hosts;
  for (int rank = 0; rank < std::min(world_size, world_.size()); ++rank)
    hosts.push_back(world_.host(rank));
  // On one host there is no need for ssh, which Open MPI 4 would otherwise look for.
  const bool one_host = std::ranges::count(hosts, hosts.front()) == std::ssize(hosts);
  std::vector<std::string> words = {"mpirun", "--oversubscribe",         "--bind-to", "none",
                                    "-n",     std::to_string(world_size)};
  if (one_host) {
    words.insert(words.end(), {"--mca", "plm_rsh_agent", "false"});
  } else {
    words.insert(words.end(), {"--host", fmt::format("{}", fmt::join(hosts, ","))});
  }
  return words;
}

ProcessResult Launcher::Run(int world_size, const std::vector<std::string>& arguments,
                            const std::filesystem::path& log) const {
  Process process = {.command = Prefix(world_size),
                     .log = log,
                     .inherits = IsInherited,
                     .more_variables = {"OMPI_ALLOW_RUN_AS_ROOT=1",
                                        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "SLURM_OVERLAP=1"},
                     // This rank may be bound to one core, and the others only wait.
                     .on_every_core = world_.size() > 1};
  process.command.push_back(ThisProgram());
  process.command.insert(process.command.end(), arguments.begin(), arguments.end());
  ProcessResult result;
  world_.AwaitUser([&] { result = RunProcess(process); });
  return result;
}

std::string ErrorIn(const ProcessResult& result) {
  const size_t at = result.output.find("error: ");
  return at == std::string::npos ? "" : result.output.substr(at, result.output.find('\n', at) - at);
}

void RequireSuccess(std::string_view command, const ProcessResult& result,
                    const std::filesystem::path& log) {
  if (result.status == 0) return;
  const std::string error = ErrorIn(result);
  throw std::runtime_error(fmt::format("`{}` exited {}{}{}; see {}", command, result.status,
                                       error.empty() ? "" : " with ", error, log.string()));
}

}  // namespace deeppipe
