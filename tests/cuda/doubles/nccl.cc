// A strict double of a non-blocking NCCL communicator, on MPI's synchronous sends.
//
// No send is buffered. Messages match in order, and their sizes must agree. A call takes effect
// only when the host polls, and a link's first use also waits for the peer's. The transfers of a
// group move at once, and the stream goes on only when all have ended.
//
// DOUBLES_LOSE_TRANSFER=N makes the process's Nth transfer never end. With DOUBLES_FAIL_TRANSFER=N
// it also reports an asynchronous error. DOUBLES_HANG_ABORT makes ncclCommAbort block.
// DOUBLES_NCCL_VERSION is the version that it claims.
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/doubles/device.h"
#include "tests/cuda/doubles/memory.h"
#include "tests/cuda/doubles/require.h"

namespace deeppipe::doubles {
namespace {

constexpr int kHandshakeTag = 7001;
constexpr int kDataTag = 7002;
constexpr int kNanByte = 0xFF;

// What a communicator shares with its queued transfers, which may outlive it.
struct Health {
  std::atomic<bool> aborted = false;
  ncclResult_t error = ncclSuccess;
  int unfinished = 0;
};

bool Test(MPI_Request& request) {
  int done = 0;
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

// MPI works on a copy, because device memory is closed while the host runs.
struct Message {
  std::shared_ptr<Health> health;
  bool send;
  int peer;
  void* data;
  size_t bytes;
  bool fails;
  bool lost;
  std::vector<std::byte> copy;
  MPI_Request request = MPI_REQUEST_NULL;

  bool Step() {
    if (health->aborted) return true;
    if (fails) health->error = ncclRemoteError;
    if (fails || lost || !(send ? StepSend() : StepReceive())) return false;
    --health->unfinished;
    return true;
  }

  bool StepSend() {
    if (request == MPI_REQUEST_NULL) {
      copy.assign(static_cast<std::byte*>(data), static_cast<std::byte*>(data) + bytes);
      MPI_Issend(copy.data(), static_cast<int>(bytes), MPI_BYTE, peer, kDataTag, MPI_COMM_WORLD,
                 &request);
    }
    if (!Test(request)) return false;
    Require(std::memcmp(copy.data(), data, bytes) == 0, "a buffer changed while it was being sent");
    return true;
  }

  bool StepReceive() {
    if (copy.empty()) std::memset(data, kNanByte, bytes);
    copy.resize(bytes);
    if (request == MPI_REQUEST_NULL) {
      int arrived = 0;
      MPI_Status status;
      MPI_Iprobe(peer, kDataTag, MPI_COMM_WORLD, &arrived, &status);
      if (arrived == 0) return false;
      int count = 0;
      MPI_Get_count(&status, MPI_BYTE, &count);
      Require(std::cmp_equal(count, bytes), "a send and its receive differ in size");
      MPI_Irecv(copy.data(), count, MPI_BYTE, peer, kDataTag, MPI_COMM_WORLD, &request);
    }
    if (!Test(request)) return false;
    std::memcpy(data, copy.data(), bytes);
    return true;
  }
};

struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::shared_ptr<Message>> messages;
  std::vector<MPI_Request> handshakes;
};
thread_local std::optional<Group> open_group;

struct Member {
  ncclUniqueId id;
  std::array<char, 256> gpu;  // Its host and bus id.
};

bool HasDuplicateGpu(const ncclUniqueId& id, int ranks) {
  Member own = {.id = id};
  std::array<char, 128> host = {};
  gethostname(host.data(), host.size() - 1);
  const char* host_id = std::getenv("NCCL_HOSTID");
  std::snprintf(own.gpu.data(), own.gpu.size(), "%s %s", host_id != nullptr ? host_id : host.data(),
                CurrentBusId().c_str());
  std::vector<Member> members(ranks);
  MPI_Allgather(&own, sizeof(own), MPI_BYTE, members.data(), sizeof(own), MPI_BYTE, MPI_COMM_WORLD);
  std::set<std::string> gpus;
  for (const Member& member : members) {
    Require(std::memcmp(&member.id, &id, sizeof(id)) == 0, "the ranks have different unique ids");
    gpus.insert(member.gpu.data());
  }
  return std::ssize(gpus) < ranks;
}

}  // namespace
}  // namespace deeppipe::doubles

// NOLINTBEGIN(readability-*,google-build-using-namespace): NCCL's names.
using namespace deeppipe::doubles;

struct ncclComm {
  int rank;
  int ranks;
  std::shared_ptr<Health> health = std::make_shared<Health>();
  Task call_in_progress;
  std::set<std::pair<int, bool>> links;  // By peer and direction.
  int transfers = 0;
  bool finalized = false;

  ncclResult_t Begin(Task call) {
    Require(!call_in_progress, "NCCL was called while its last call was in progress");
    Require(!finalized, "a communicator was used after ncclCommFinalize");
    call_in_progress = std::move(call);
    return ncclInProgress;
  }

  ncclResult_t Post(bool send, void* data, size_t bytes, ncclDataType_t type, int peer,
                    cudaStream_t stream) {
    Require(!IsCapturing(), "a graph holds a transfer");
    Require(peer != rank && peer >= 0 && peer < ranks, "a transfer has an invalid peer");
    Require(type == ncclUint8 && IsDevice(data, bytes), "a transfer is outside device memory");
    const auto is_chosen = [number = ++transfers](const char* variable) {
      const char* chosen = std::getenv(variable);
      return chosen != nullptr && std::atoi(chosen) == number;
    };
    const auto message = std::make_shared<Message>(Message{health, send, peer, data, bytes,
                                                           is_chosen("DOUBLES_FAIL_TRANSFER"),
                                                           is_chosen("DOUBLES_LOSE_TRANSFER")});
    MPI_Request handshake = MPI_REQUEST_NULL;
    if (links.emplace(peer, send).second) {
      if (send) MPI_Issend(nullptr, 0, MPI_BYTE, peer, kHandshakeTag, MPI_COMM_WORLD, &handshake);
      if (!send) MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kHandshakeTag, MPI_COMM_WORLD, &handshake);
    }
    ++health->unfinished;
    Require(open_group.has_value(), "a transfer is outside a group");
    Require(open_group->messages.empty() || open_group->stream == stream,
            "a group has two streams");
    open_group->comm = this;
    open_group->stream = stream;
    open_group->messages.push_back(message);
    open_group->handshakes.push_back(handshake);
    return ncclSuccess;
  }
};

ncclResult_t ncclGetVersion(int* version) {
  const char* claimed = std::getenv("DOUBLES_NCCL_VERSION");
  *version = claimed != nullptr ? std::atoi(claimed) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  Require(!open_group, "groups are nested");
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Group group = std::exchange(open_group, std::nullopt).value();
  Require(!group.messages.empty(), "a group is empty");
  return group.comm->Begin([group]() mutable {
    if (!std::ranges::all_of(group.handshakes, Test)) return false;
    Enqueue(group.stream, [messages = group.messages]() mutable {
      std::erase_if(messages, [](auto& message) { return message->Step(); });
      return messages.empty();
    });
    return true;
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "a test double"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal + 1, sizeof(*id) - 1, "%d", getpid());  // Not a C string.
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Require(config->magic == 0xcafebeef, "a config lacks NCCL_CONFIG_INITIALIZER");
  Require(config->blocking == 0, "a blocking communicator cannot be aborted safely");
  Require(id.internal[1] != 0, "a unique id is not from ncclGetUniqueId");
  *comm = new ncclComm{.rank = rank, .ranks = ranks};
  if (HasDuplicateGpu(id, ranks)) (*comm)->health->error = ncclInvalidUsage;
  return (*comm)->Begin([] { return true; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  Require(comm != nullptr, "a communicator was used after its end");
  *state = comm->call_in_progress ? ncclInProgress : comm->health->error;
  if (comm->call_in_progress && comm->call_in_progress()) comm->call_in_progress = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return comm->Post(/*send=*/true, const_cast<void*>(data), count, type, peer, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return comm->Post(/*send=*/false, data, count, type, peer, stream);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const ncclResult_t result = comm->Begin([comm] { return comm->health->unfinished == 0; });
  comm->finalized = true;
  return result;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Require(comm->finalized && !comm->call_in_progress, "ncclCommDestroy would block");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  while (std::getenv("DOUBLES_HANG_ABORT") != nullptr) pause();
  comm->health->aborted = true;
  delete comm;
  std::fputs("doubles: the communicator was aborted\n", stderr);
  return ncclSuccess;
}
// NOLINTEND(readability-*,google-build-using-namespace)
