// The transport for CPU ranks. Their back end works as it is called, so a wait blocks the caller.
#include <glog/logging.h>
#include <mpi.h>

#include <climits>
#include <vector>

#include "parallel/comm/transport.h"

namespace deeppipe {
namespace {

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const World& world) : world_(world) {}

  void Reserve(int count) override {
    if (count > std::ssize(requests_)) requests_.resize(count);
    started_.reserve(requests_.size());
  }

  void StartGroup(std::span<const Transfer> group) override {
    for (const Transfer& transfer : group) Post(transfer);
  }

  void Await(int id) override {
    Request& request = requests_[id];
    world_.WaitUntil([&] { return Ended(request); }, request.peer, request.description);
  }

  // Testing any one request advances them all.
  void Poll() override {
    while (oldest_ < started_.size() && Ended(requests_[started_[oldest_]])) ++oldest_;
  }

  void Finish() override {
    for (; oldest_ < started_.size(); ++oldest_) Await(started_[oldest_]);
    started_.clear();
    oldest_ = 0;
  }

 private:
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    int peer = 0;
    const char* description = "";
  };

  void Post(const Transfer& transfer) {
    constexpr int kTag = 0;
    // MPI counts in an int. Only a table of floats can outgrow that.
    const bool as_floats = transfer.data.size() > INT_MAX;
    const size_t count = transfer.data.size() / (as_floats ? sizeof(float) : 1);
    CHECK_LE(count, size_t{INT_MAX}) << transfer.description << " is too large for MPI";
    MPI_Datatype type = as_floats ? MPI_FLOAT : MPI_BYTE;
    Request& request = requests_[transfer.id];
    request.peer = transfer.peer;
    request.description = transfer.description;
    if (transfer.send) {
      MPI_Issend(transfer.data.data(), static_cast<int>(count), type, transfer.peer, kTag,
                 MPI_COMM_WORLD, &request.handle);
    } else {
      MPI_Irecv(transfer.data.data(), static_cast<int>(count), type, transfer.peer, kTag,
                MPI_COMM_WORLD, &request.handle);
    }
    started_.push_back(transfer.id);
  }

  static bool Ended(Request& request) {
    int ended = 0;
    MPI_Test(&request.handle, &ended, MPI_STATUS_IGNORE);
    return ended != 0;
  }

  const World& world_;
  std::vector<Request> requests_;  // By id.
  std::vector<int> started_;       // Since the last Finish.
  size_t oldest_ = 0;              // All before it in `started_` have ended.
};

}  // namespace

std::unique_ptr<Transport> MakeMpiTransport(World& world) {
  return std::make_unique<MpiTransport>(world);
}

}  // namespace deeppipe
