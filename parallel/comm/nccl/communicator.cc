#include "parallel/comm/nccl/communicator.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <set>
#include <thread>
#include <utility>

#include "parallel/comm/deadline.h"
#include "parallel/comm/nccl/nccl_api.h"
#include "runtime/cuda/stream_backend.h"

namespace deeppipe {
namespace {

// NCCL refuses two ranks with the same host and bus id. So when ranks share a GPU, each poses as a
// host of its own, and they talk through sockets. NCCL reads these variables when first called.
void AllowSharedGpus(World& world, const std::string& bus_id) {
  const std::vector<std::string> bus_ids = world.AllGather(bus_id, "the GPUs' bus ids");
  std::set<std::pair<std::string, std::string>> gpus;
  std::set<std::string> hosts;
  for (int rank = 0; rank < world.size(); ++rank) {
    gpus.emplace(world.host(rank), bus_ids[rank]);
    hosts.insert(world.host(rank));
  }
  if (std::ssize(gpus) == world.size()) return;
  setenv("NCCL_HOSTID", fmt::format("rank{}", world.rank()).c_str(), /*replace=*/1);
  setenv("NCCL_NET", "Socket", /*replace=*/1);
  setenv("NCCL_P2P_DISABLE", "1", /*replace=*/1);
  setenv("NCCL_SHM_DISABLE", "1", /*replace=*/1);
  if (hosts.size() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
}

// Each of these gives way to a value that the user has set.
void SuitNcclToPipelines() {
  // NCCL shares its channels out among all ranks, which would leave each peer one in a large job.
  // A pipeline talks to one peer at a time, so that peer should have them all.
  const std::string channels = std::to_string(cuda::kTransferMultiprocessors);
  setenv("NCCL_NCHANNELS_PER_NET_PEER", channels.c_str(), /*replace=*/0);
  // Inside one node, a message takes another channel only beyond 32 chunks. This is the size that
  // NCCL itself uses for NVLink in a job of several nodes.
  setenv("NCCL_P2P_NVL_CHUNKSIZE", "131072", /*replace=*/0);
  // NVLS serves only collectives, and setting it up fails or hangs under a faulty Fabric Manager.
  setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(World& world, NcclApi api) : world_(world), api_(std::move(api)) {}

  // A send's kernel may end while its data is still leaving, and ncclCommDestroy waits for that.
  // It blocks, even on this communicator.
  ~NcclCommunicator() override {
    // An error that is not NCCL's ends the process anyway, and an abort could block its message.
    const bool failing = std::uncaught_exceptions() > 0;
    if (failing && last_error_.empty()) return;
    for (ncclComm_t& comm : comms_) {
      if (comm == nullptr) continue;
      if (!failing && Finalize(comm)) {
        const Deadline deadline(world_.timeout_seconds(), OnThisRank("NCCL did not close in time"));
        api_.ncclCommDestroy(std::exchange(comm, nullptr));
      } else {
        Abort(last_error_.empty() ? "NCCL did not close" : last_error_);
      }
    }
  }

  void Connect() {
    for (const int kind : {kBesidePasses, kClosing}) {
      const ncclUniqueId id = ShareId();
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;  // A blocking call could be neither timed out nor aborted safely.
      if (kind == kBesidePasses) config.maxCTAs = cuda::kTransferMultiprocessors;
      Check(api_.ncclCommInitRankConfig(&comms_[kind], world_.size(), id, world_.rank(), &config));
      world_.WaitUntil([&] { return Ready(); }, World::kAllRanks, "NCCL to connect the GPUs");
    }
  }

  void Post(std::span<const Transfer> group, cudaStream_t stream) override {
    ncclComm_t comm = comms_[group.front().closing ? kClosing : kBesidePasses];
    Check(api_.ncclGroupStart());
    for (const Transfer& transfer : group) {
      const auto [data, bytes] = std::pair(transfer.data.data(), transfer.data.size());
      Check(transfer.send ? api_.ncclSend(data, bytes, ncclUint8, transfer.peer, comm, stream)
                          : api_.ncclRecv(data, bytes, ncclUint8, transfer.peer, comm, stream));
    }
    Check(api_.ncclGroupEnd());
  }

  bool Ready() override {
    return std::ranges::all_of(comms_, [&](ncclComm_t comm) {
      ncclResult_t state = ncclSuccess;
      if (comm != nullptr) Check(api_.ncclCommGetAsyncError(comm, &state));
      Check(state);
      return state == ncclSuccess;
    });
  }

  std::string ReplicaWarning() const override {
    if (api_.version >= NCCL_VERSION(2, 28, 9)) return "";
    return fmt::format(
        "this is NCCL {}.{}.{}, and NCCL mended hangs in exchanges like that of replicas on "
        "several hosts up to 2.28.9; put a newer libnccl.so.2 first in LD_LIBRARY_PATH",
        api_.version / 10000, api_.version / 100 % 100, api_.version % 100);
  }

  // An abort waits for its communicator's kernels, which may be queued behind the other's. So the
  // two are aborted at once.
  void Abort(const std::string& cause) override {
    const Deadline deadline(kGraceSeconds, OnThisRank(cause));
    std::array<std::jthread, 2> aborts;
    for (const int kind : {kBesidePasses, kClosing}) {
      if (comms_[kind] == nullptr) continue;
      aborts[kind] = std::jthread(api_.ncclCommAbort, std::exchange(comms_[kind], nullptr));
    }
  }

 private:
  // A transfer beside passes has few multiprocessors, and one that closes the step has all that
  // NCCL wants. A communicator has one such limit, so there are two. They share one stream, and so
  // never run at the same time, which NCCL does not promise to survive.
  static constexpr int kBesidePasses = 0;
  static constexpr int kClosing = 1;

  std::string OnThisRank(const std::string& message) const {
    return fmt::format("{}: {}", world_.Name(world_.rank()), message);
  }

  void Check(ncclResult_t result) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    // Where a control group hides a peer's GPU, NCCL may still try to open it.
    const bool maybe_hidden = result == ncclUnhandledCudaError && std::getenv("SLURM_JOB_ID");
    last_error_ =
        fmt::format("NCCL failed: {} ({}); {}NCCL_DEBUG=INFO shows more",
                    api_.ncclGetErrorString(result), api_.ncclGetLastError(nullptr),
                    maybe_hidden ? "under SLURM, try --gpus-per-node with --gpu-bind=none; " : "");
    throw std::runtime_error(last_error_);
  }

  ncclUniqueId ShareId() {
    ncclUniqueId id = {};
    world_.Together(
        [&] {
          if (world_.is_coordinator()) Check(api_.ncclGetUniqueId(&id));
        },
        "NCCL's address");
    const std::string bytes = world_.Broadcast({id.internal, sizeof(id)}, "NCCL's address");
    std::memcpy(id.internal, bytes.data(), sizeof(id));
    return id;
  }

  bool Finalize(ncclComm_t comm) noexcept {
    try {
      Check(api_.ncclCommFinalize(comm));
      world_.WaitUntil([&] { return Ready(); }, World::kAllRanks, "NCCL to close");
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  World& world_;
  NcclApi api_;
  std::array<ncclComm_t, 2> comms_ = {};
  std::string last_error_;
};

}  // namespace

std::unique_ptr<Communicator> MakeCommunicator(World& world, const std::string& bus_id) {
  SuitNcclToPipelines();
  AllowSharedGpus(world, bus_id);
  std::unique_ptr<NcclCommunicator> communicator;
  world.Together([&] { communicator = std::make_unique<NcclCommunicator>(world, NcclApi()); },
                 "NCCL to load");
  communicator->Connect();
  return communicator;
}

}  // namespace deeppipe
