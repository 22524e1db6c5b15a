// `deeppipe doctor`: checks MPI, the devices and the links, and says how to fix what it finds.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/device.h"
#include "engine/input.h"
#include "engine/planning/costs.h"
#include "engine/used_keys.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/version.h"
#include "parallel/comm/link_check.h"
#include "runtime/cuda/cuda.h"
#include "runtime/io/files.h"
#include "runtime/io/process.h"
#include "train/saving/shared_folder.h"

DECLARE_string(cluster);

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr double kTimeoutSeconds = 30;
// Ten-gigabit Ethernet gives over twice this, and one-gigabit a quarter of it.
constexpr double kSlowGigabytesPerSecond = 0.4;
// What a stage sends for 16,384 tokens of a decoder that is 512 wide.
constexpr LinkProbe kLargeProbe = {.bytes = 64 << 20, .round_trips = 2};

// To try mpirun, this command starts itself under it, with this variable set. It then only prints
// how many ranks have joined.
constexpr const char* kTrialVariable = "DEEPPIPE_DOCTOR_TRIAL";
std::string TrialLine(int ranks) { return fmt::format("a world of {} rank(s)\n", ranks); }

bool IsSet(const char* variable) { return std::getenv(variable) != nullptr; }

// Both rates are in GB/s.
std::string_view AdviceOnLink(double measured, double assumed) {
  if (measured < kSlowGigabytesPerSecond) {
    return "; that is slow: give each rank a core, and name the fast network in "
           "OMPI_MCA_btl_tcp_if_include or NCCL_SOCKET_IFNAME";
  }
  if (measured < assumed / 2) return "; run `deeppipe profile`, and give its file as --cluster";
  return "";
}

class Doctor {
 public:
  Doctor(World& world, std::optional<proto::Cluster> cluster)
      : world_(world), cluster_(std::move(cluster)) {}

  int Run(const proto::RuntimeConfig& runtime) {
    if (world_.is_coordinator()) fmt::print("{}\n", VersionText());
    if (world_.size() == 1 && !IsSet("PMIX_RANK")) {
      CheckMpirun();
      CheckSrun();
    } else {
      Check("ranks", [&] {
        world_.RequireSame(VersionText(), "build", "give all hosts one program and one MPI");
        Print("ok", "ranks", fmt::format("{} have joined, all of one build", world_.size()));
      });
    }
    Check("devices", [&] {
      const Device device = OpenDevice(world_, runtime);
      ReportDevices(device, runtime);
      ReportLinks(device);
    });
    if (!FLAGS_out.empty()) Check("folder", [&] { CheckFolder(FLAGS_out); });
    if (world_.is_coordinator()) fmt::print("\n{} problem(s) found\n", problems_);
    return problems_ == 0 ? 0 : 1;
  }

 private:
  void Print(std::string_view verdict, std::string_view topic, const std::string& text) const {
    if (!world_.is_coordinator()) return;
    fmt::print("{:<8}{:<8}{}\n", verdict, topic, text);
    std::fflush(stdout);
  }

  void Problem(std::string_view topic, const std::string& text) {
    ++problems_;
    Print("PROBLEM", topic, text);
  }

  void Check(std::string_view topic, FunctionRef<void()> check) {
    try {
      check();
    } catch (const SharedError& error) {
      Problem(topic, error.what());
    }
  }

  void CheckMpirun() {
    if (!IsOnPath("mpirun")) {
      return Problem("mpirun", "it is not on PATH; install openmpi-bin, or load your MPI module");
    }
    const ProcessResult trial =
        RunProcess({.command = {"mpirun", "-n", "2", "--oversubscribe", "--allow-run-as-root",
                                ThisProgram(), "doctor"},
                    .more_variables = {fmt::format("{}=1", kTrialVariable)},
                    .timeout_seconds = kTimeoutSeconds});
    if (trial.status == 0 && trial.output.find(TrialLine(2)) != std::string::npos) {
      Print("ok", "mpirun", "it starts two ranks; run doctor under it to check hosts and links");
    } else if (trial.output.find("plm_rsh_agent") != std::string::npos) {
      Problem("mpirun", "it finds no ssh; install that, or export OMPI_MCA_plm_rsh_agent=false");
    } else {
      Problem("mpirun", fmt::format("it does not start two ranks that join; put the mpirun of {} "
                                    "first on PATH. It printed:\n{}",
                                    MpiVersion(), trial.output));
    }
    if (geteuid() == 0 && !IsSet("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")) {
      Print("note", "mpirun", "as root, give it --allow-run-as-root");
    }
  }

  void CheckSrun() {
    if (!IsSet("SLURM_CONF") && !IsSet("SLURM_JOB_ID") && !fs::exists("/etc/slurm/slurm.conf")) {
      return;
    }
    const ProcessResult plugins =
        RunProcess({.command = {"srun", "--mpi=list"}, .timeout_seconds = kTimeoutSeconds});
    if (plugins.output.find("pmix") != std::string::npos) {
      Print("ok", "srun", "it has PMIx; start ranks with `srun --mpi=pmix`");
    } else {
      Print("note", "srun", "it lists no PMIx plugin; use train_mpirun.sbatch");
    }
  }

  void ReportDevices(const Device& device, const proto::RuntimeConfig& runtime) {
    for (int rank = 0; rank < world_.size(); ++rank) {
      Print("ok", "device",
            fmt::format("{}: {}, {} to use", world_.Name(rank), device.descriptions[rank],
                        FormatBytes(device.memory_bytes[rank])));
    }
    if (device.is_gpu) return;
    if (GpuUseOf(runtime) == GpuUse::kIfPresent) {
      const std::vector<std::string> reasons =
          world_.AllGather(FindCudaDevices().why_none, "the search for GPUs");
      const auto reason = std::ranges::max_element(reasons, {}, &std::string::size);
      Print("note", "device",
            fmt::format("training would use CPUs, as {} has no GPU: {}",
                        world_.Name(static_cast<int>(reason - reasons.begin())), *reason));
    }
    if (IsSet("OMPI_MCA_orte_bound_at_launch") && !IsSet("OMPI_MCA_hwloc_base_binding_policy")) {
      Print("note", "cores", "mpirun has pinned the ranks; give it --bind-to none for all cores");
    }
  }

  void ReportLinks(const Device& device) {
    const proto::Cluster cluster = cluster_.value_or(TypicalCluster(device.is_gpu));
    const auto check = [&](LinkProbe probe) {
      return CheckLinks(world_, *device.backend, *device.transport, probe);
    };
    const std::vector<CheckedLink> usual = check({});
    const std::vector<CheckedLink> large = check(kLargeProbe);
    for (size_t i = 0; i < usual.size(); ++i) {
      const auto& [from, to, link, intact] = usual[i];
      const std::string ends = world_.Name(from) + " to " + world_.Name(to);
      if (!intact || !large[i].intact) {
        Problem("link", ends + " changed a message; have the network and the devices checked");
        continue;
      }
      const bool on_one_host = world_.host(from) == world_.host(to);
      const double assumed =
          (on_one_host ? cluster.within_host() : cluster.between_hosts()).gb_per_second();
      const double usual_rate = 1e-9 / link.seconds_per_byte;
      const double large_rate = 1e-9 / large[i].link.seconds_per_byte;
      const std::string_view advice = AdviceOnLink(std::min(usual_rate, large_rate), assumed);
      Print(advice.empty() ? "ok" : "note", "link",
            fmt::format(
                "{}: {:.0f} us, {:.2f} GB/s at {} and {:.2f} at {}, where plans assume {:g}{}",
                ends, 1e6 * link.latency_seconds, usual_rate, FormatBytes(LinkProbe().bytes),
                large_rate, FormatBytes(kLargeProbe.bytes), assumed, advice));
    }
  }

  void CheckFolder(const fs::path& folder) {
    if (const std::string fault = FindUnsharedFolder(world_, folder); !fault.empty()) {
      return Problem("folder", fault);
    }
    Print("ok", "folder",
          fmt::format("all ranks see {}, which has {} free", folder.string(),
                      FormatBytes(static_cast<int64_t>(fs::space(folder).available))));
  }

  World& world_;
  std::optional<proto::Cluster> cluster_;
  int problems_ = 0;
};

int RunDoctor(const Invocation& invocation) {
  World& world = invocation.world;
  if (IsSet(kTrialVariable)) {
    fmt::print("{}", TrialLine(world.size()));
    return 0;
  }
  proto::RuntimeConfig runtime;
  std::optional<proto::Cluster> cluster;
  world.Together(
      [&] {
        const proto::Config keys = ReadConfig("", invocation.overrides);
        RequireUsedKeys(keys, kDeviceKeys, "doctor");
        runtime = keys.runtime();
        if (!FLAGS_cluster.empty()) cluster = ReadCluster(FLAGS_cluster);
      },
      "the config to be read");
  world.set_timeout_seconds(runtime.has_timeout_seconds() ? runtime.timeout_seconds()
                                                          : kTimeoutSeconds);
  return Doctor(world, cluster).Run(runtime);
}

const CommandRegistration kDoctor({
    .name = "doctor",
    .summary = "Check MPI, the devices and the links, and say how to fix what is wrong.",
    .example = "srun --mpi=pmix deeppipe doctor --out=/scratch/runs runtime.device=cuda",
    .flags = {{"out", "FOLDER", "Also check that all ranks share this folder."},
              {"cluster", "FILE.txtpb",
               "Compare the links with this file's, not with typical ones."}},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunDoctor,
});

}  // namespace
}  // namespace deeppipe
