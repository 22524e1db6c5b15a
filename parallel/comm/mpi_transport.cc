// The transport for CPU ranks. Their back end works as it is called, so a wait blocks the caller.
#include <glog/logging.h>
#include <mpi.h>

#include <climits>
#include <optional>
#include <vector>

#include "parallel/comm/transport.h"

namespace deeppipe {
namespace {

class MpiTransport final : public Transport {
 public:
  MpiTransport(const World& world, Backend& backend) : world_(world), backend_(backend) {}

  void Reserve(int count) override {
    if (count > std::ssize(requests_)) requests_.resize(count);
    started_.reserve(requests_.size());
  }

  void StartGroup(std::span<const Transfer> group) override {
    for (const Transfer& transfer : group) {
      requests_[transfer.id] = {.transfer = transfer, .place = started_.size()};
      started_.push_back(transfer.id);
    }
    PostUpToASum();
  }

  void StartSum(int id, const AddInOrderArgs& sum) override {
    requests_[id] = {.sum = sum, .place = started_.size()};
    started_.push_back(id);
  }

  // What is held up by a sum waits for the transfers before that sum.
  void Await(int id) override {
    Request& request = requests_[id];
    for (Poll(); request.place >= posted_ && oldest_ < started_.size(); Poll()) {
      WaitFor(requests_[started_[oldest_]]);
    }
    WaitFor(request);
  }

  // Testing any one request advances them all.
  void Poll() override {
    for (; oldest_ < started_.size(); ++oldest_) {
      Request& request = requests_[started_[oldest_]];
      if (!Ended(request)) return;
      if (!request.sum) continue;
      backend_.AddInOrder(*request.sum);
      ++posted_;
      PostUpToASum();
    }
  }

  void Finish() override {
    for (Poll(); oldest_ < started_.size(); Poll()) WaitFor(requests_[started_[oldest_]]);
    started_.clear();
    oldest_ = posted_ = 0;
  }

 private:
  struct Request {
    Transfer transfer;
    std::optional<AddInOrderArgs> sum;  // In place of the transfer.
    size_t place = 0;                   // In `started_`.
    MPI_Request handle = MPI_REQUEST_NULL;
  };

  void WaitFor(Request& request) const {
    world_.WaitUntil([&] { return Ended(request); }, request.transfer.peer,
                     request.transfer.description);
  }

  void PostUpToASum() {
    for (; posted_ < started_.size() && !requests_[started_[posted_]].sum; ++posted_) {
      Post(requests_[started_[posted_]]);
    }
  }

  static void Post(Request& request) {
    const Transfer& transfer = request.transfer;
    constexpr int kTag = 0;
    // MPI counts in an int. Only a table of floats can outgrow that.
    const bool as_floats = transfer.data.size() > INT_MAX;
    const size_t count = transfer.data.size() / (as_floats ? sizeof(float) : 1);
    CHECK_LE(count, size_t{INT_MAX}) << transfer.description << " is too large for MPI";
    MPI_Datatype type = as_floats ? MPI_FLOAT : MPI_BYTE;
    if (transfer.send) {
      MPI_Issend(transfer.data.data(), static_cast<int>(count), type, transfer.peer, kTag,
                 MPI_COMM_WORLD, &request.handle);
    } else {
      MPI_Irecv(transfer.data.data(), static_cast<int>(count), type, transfer.peer, kTag,
                MPI_COMM_WORLD, &request.handle);
    }
  }

  static bool Ended(Request& request) {
    int ended = 0;
    MPI_Test(&request.handle, &ended, MPI_STATUS_IGNORE);
    return ended != 0;
  }

  const World& world_;
  Backend& backend_;
  std::vector<Request> requests_;  // By id.
  std::vector<int> started_;       // Since the last Finish.
  size_t oldest_ = 0;              // All before it in `started_` have ended.
  size_t posted_ = 0;  // MPI has been given all before it, and the sums among them are done.
};

}  // namespace

std::unique_ptr<Transport> MakeMpiTransport(World& world, Backend& cpu_backend) {
  return std::make_unique<MpiTransport>(world, cpu_backend);
}

}  // namespace deeppipe
