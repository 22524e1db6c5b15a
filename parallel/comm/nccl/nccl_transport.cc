// Moves messages from device to device on a stream of their own, tied to compute by events.
#include <fmt/format.h>
#include <glog/logging.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "parallel/comm/deadline.h"
#include "parallel/comm/nccl/communicator.h"
#include "parallel/comm/nccl/watchdog.h"
#include "parallel/comm/transport.h"
#include "runtime/cuda/handles.h"
#include "runtime/cuda/stream_backend.h"

namespace deeppipe {
namespace {

using cuda::Check;

// A transfer's few blocks should not queue behind a large kernel's many.
cuda::Stream MakeUrgentStream() {
  int lowest = 0;
  int highest = 0;
  Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
  return cuda::MakeStream(highest);
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(World& world, cuda::StreamBackend& backend) : world_(world), backend_(backend) {
    if (world.size() == 1) return;
    communicator_ = MakeCommunicator(world, backend.bus_id());
    watchdog_.emplace(world.timeout_seconds(), [this] { FreeStuckHost(); });
  }

  void Reserve(int count) override {
    if (!watchdog_) return;
    const auto lock = Enter();
    while (std::ssize(ended_) < count) ended_.push_back(cuda::MakeEvent(cudaEventDisableTiming));
    started_.reserve(ended_.size());
  }

  void StartGroup(std::span<const Transfer> group) override {
    for (const Transfer& transfer : group) {
      CHECK(transfer.peer != world_.rank() && transfer.id < std::ssize(ended_));
    }
    Check(cudaEventRecord(computed_.get(), backend_.stream()), "ordering a transfer");
    Check(cudaStreamWaitEvent(stream_.get(), computed_.get(), 0), "ordering a transfer");
    // An event recorded before NCCL has queued its kernel would not cover the transfer. This wait
    // is for the peer only on a link's first use.
    bool posted = false;
    WaitFor(group.front(), [&] {
      if (!std::exchange(posted, true)) communicator_->Post(group, stream_.get());
      return communicator_->Ready();
    });
    for (const Transfer& transfer : group) {
      Check(cudaEventRecord(ended_[transfer.id].get(), stream_.get()), "ordering a transfer");
    }
    const auto lock = Enter();
    started_.insert(started_.end(), group.begin(), group.end());
  }

  void StartSum(int id, const AddInOrderArgs& sum) override {
    backend_.AddInOrderOn(stream_.get(), sum);
    Check(cudaEventRecord(ended_.at(id).get(), stream_.get()), "ordering a sum");
  }

  void Await(int id) override {
    Check(cudaStreamWaitEvent(backend_.stream(), ended_.at(id).get(), 0), "awaiting a transfer");
  }

  // NCCL's kernels and threads advance by themselves.
  void Poll() override {}

  void Finish() override {
    for (const Transfer& transfer : started_) {
      WaitFor(transfer, [&] { return communicator_->Ready() && IsReached(ended_[transfer.id]); });
    }
    if (watchdog_) {
      AwaitCompute();
      const auto lock = Enter();
      started_.clear();
    }
    backend_.Synchronize();
  }

  std::string ReplicaWarning() const override {
    return communicator_ ? communicator_->ReplicaWarning() : "";
  }

 private:
  std::unique_lock<std::mutex> Enter() {
    auto lock = watchdog_->Pause();
    if (!failure_.empty()) throw std::runtime_error(failure_);
    return lock;
  }

  // Spinning in the driver would pass for work with the other ranks, even on a GPU that hangs.
  void AwaitCompute() {
    Check(cudaEventRecord(computed_.get(), backend_.stream()), "ending a step");
    world_.WaitUntil([&] { return IsReached(computed_); }, World::kAllRanks, "this rank's GPU");
  }

  static bool IsReached(const cuda::Event& event) {
    const cudaError_t status = cudaEventQuery(event.get());
    if (status == cudaErrorNotReady) return false;
    Check(status, "running queued work");
    return true;
  }

  void WaitFor(const Transfer& transfer, FunctionRef<bool()> done) {
    bool polling = false;
    try {
      world_.WaitUntil(
          [&] {
            polling = true;
            const auto lock = Enter();
            const bool result = done();
            polling = false;
            return result;
          },
          transfer.peer, transfer.description);
    } catch (const std::exception& error) {
      const auto lock = Enter();
      // A timeout names the peer and the transfer itself.
      Fail(polling ? fmt::format("{}, in {}", error.what(), Describe(transfer)) : error.what());
      throw std::runtime_error(failure_);
    }
  }

  std::string Describe(const Transfer& transfer) const {
    return fmt::format("{} {} {} {}", transfer.send ? "sending" : "receiving", transfer.description,
                       transfer.send ? "to" : "from", world_.Name(transfer.peer));
  }

  void Fail(std::string message) {
    failure_ = std::move(message);
    communicator_->Abort(failure_);
  }

  // The driver blocks the host when its launch queue is full, or to load a kernel. Behind a silent
  // peer that would last for ever, with nobody polling, so the watchdog's thread aborts.
  void FreeStuckHost() {
    if (started_.empty() || !failure_.empty()) return;
    // While it loads a kernel the driver blocks every other thread too, this one included.
    std::optional<Deadline> deadline(
        std::in_place, kGraceSeconds,
        fmt::format("{}: {}", world_.Name(world_.rank()), NoProgress(started_.back())));
    cudaSetDevice(backend_.ordinal());
    const auto stuck = std::ranges::find_if(started_, [&](const Transfer& transfer) {
      return cudaEventQuery(ended_[transfer.id].get()) == cudaErrorNotReady;
    });
    deadline.reset();
    if (stuck != started_.end()) Fail(NoProgress(*stuck));
  }

  std::string NoProgress(const Transfer& transfer) const {
    return fmt::format(
        "no progress in {} s, {}. If the job is only slow, raise runtime.timeout_seconds",
        world_.timeout_seconds(), Describe(transfer));
  }

  World& world_;
  cuda::StreamBackend& backend_;
  cuda::Stream stream_ = MakeUrgentStream();
  cuda::Event computed_ = cuda::MakeEvent(cudaEventDisableTiming);

  // The watchdog reads these, so they change only under its lock.
  std::vector<cuda::Event> ended_;  // By id.
  std::vector<Transfer> started_;   // Since the last Finish.
  std::string failure_;
  std::unique_ptr<Communicator> communicator_;

  std::optional<Watchdog> watchdog_;  // A world of one has neither it nor a communicator.
};

}  // namespace

std::unique_ptr<Transport> MakeNcclTransport(World& world, Backend& cuda_backend) {
  return std::make_unique<NcclTransport>(world, dynamic_cast<cuda::StreamBackend&>(cuda_backend));
}

}  // namespace deeppipe
