#include "parallel/comm/world.h"

#include <fmt/format.h>
#include <glog/logging.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>

#include "parallel/comm/deadline.h"
#include "parallel/comm/end_launcher.h"
#include "parallel/comm/heartbeat.h"
#include "runtime/error.h"
#include "runtime/io/console.h"
#include "runtime/io/process.h"

namespace deeppipe {
namespace {

bool UnderMpirun() { return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr; }

// In the shell of `srun --pty`, the step's other tasks run nothing. A step that is started from
// that shell inherits the variable, but has no terminal.
bool InInteractiveStep() {
  return std::getenv("SLURM_PTY_PORT") != nullptr && !UnderMpirun() &&
         std::ifstream("/dev/tty").is_open();
}

// mpirun and `srun --mpi=pmix` set the first of these; `srun --mpi=pmi2` and other MPIs set the
// second.
const char* LauncherRank() {
  if (InInteractiveStep()) return nullptr;
  if (const char* rank = std::getenv("PMIX_RANK")) return rank;
#ifdef OPEN_MPI
  // Open MPI crashes in its start under `srun --mpi=pmi2`, so those tasks are taken as lone copies.
  if (std::getenv("SLURM_STEP_NUM_TASKS") != nullptr) return nullptr;
#endif
  return std::getenv("PMI_RANK");
}

// Plain `srun` starts each task as a world of one, and all would write the same files.
void CheckSlurmTasks(int world_size) {
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  if (tasks == nullptr || UnderMpirun() || InInteractiveStep() || std::atoi(tasks) == world_size)
    return;
  throw UserError(
      "srun started {} tasks, but MPI joins only {} of them; use `srun --mpi=pmix`, or mpirun "
      "where SLURM has no PMIx",
      tasks, world_size);
}

// Ends the process if MPI's start or end, which wait for every rank and cannot be polled, outlast
// the timeout. No rank can tell which is missing, so each that waits names itself.
Deadline MpiDeadline(double timeout_seconds, const char* what) {
  constexpr double kUsualSeconds = 3;
  return {timeout_seconds + kUsualSeconds,
          fmt::format(
              "rank {} ({}): no answer in {} s, waiting for {}. The rank that does not report "
              "this is dead, frozen or cut off; if it is only slow, raise runtime.timeout_seconds",
              LauncherRank(), HostName(), timeout_seconds, what)};
}

class StateScope {
 public:
  StateScope(Heartbeat* heartbeat, Heartbeat::State state, int peer, std::string_view what)
      : heartbeat_(heartbeat) {
    if (heartbeat_ != nullptr) heartbeat_->Enter(state, peer, what);
  }
  ~StateScope() {
    if (heartbeat_ != nullptr) heartbeat_->Enter(Heartbeat::State::kWorking);
  }
  StateScope(const StateScope&) = delete;
  StateScope& operator=(const StateScope&) = delete;

 private:
  Heartbeat* heartbeat_;
};

void Complete(const World& world, MPI_Request& request, std::string_view what) {
  world.WaitUntil(
      [&] {
        int done = 0;
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        return done != 0;
      },
      World::kAllRanks, what);
}

// MPI counts in an int, so a large value moves in pieces.
void ForEachPiece(size_t bytes, FunctionRef<void(size_t first, int count)> move) {
  constexpr size_t kMostBytes = size_t{1} << 30;
  for (size_t first = 0; first < bytes; first += kMostBytes) {
    move(first, static_cast<int>(std::min(kMostBytes, bytes - first)));
  }
}

}  // namespace

void ReportError(std::string_view message) {
  PrintToStderr("deeppipe: error: {}\n", message);
  LOG(ERROR) << message;
}

bool World::IsLaterRank() {
  const char* rank = LauncherRank();
  return rank != nullptr && std::atoi(rank) > 0;
}

World::World(Alone /*unused*/)
    : uses_mpi_(false), hosts_{HostName()}, timeout_seconds_(kDefaultTimeoutSeconds) {}

World::World(double timeout_seconds)
    : uses_mpi_(LauncherRank() != nullptr), hosts_{HostName()}, timeout_seconds_(timeout_seconds) {
  if (!uses_mpi_) {
    CheckSlurmTasks(1);
    return;
  }
  const Deadline deadline = MpiDeadline(timeout_seconds, "the ranks to start");
  int provided = 0;
  int size = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  CheckSlurmTasks(size);
  if (provided < MPI_THREAD_MULTIPLE) {
    throw UserError("this MPI lacks MPI_THREAD_MULTIPLE; build against Open MPI 3 or later");
  }
  hosts_.resize(size);
  hosts_ = AllGather(HostName(), "the ranks to start");
  if (size > 1) heartbeat_ = std::make_unique<Heartbeat>(*this);
}

World::~World() {
  heartbeat_.reset();
  if (!uses_mpi_) return;
  const Deadline deadline = MpiDeadline(timeout_seconds_, "the ranks to end");
  MPI_Finalize();
}

std::string World::Name(int rank) const { return fmt::format("rank {} ({})", rank, hosts_[rank]); }

void World::WaitUntil(FunctionRef<bool()> done, int peer, std::string_view what) const {
  // A short wait is a pipeline bubble, where latency counts. A long one should not hold a core.
  constexpr std::chrono::milliseconds kSpin(500);
  const StateScope waiting(heartbeat_.get(), Heartbeat::State::kWaiting, peer, what);
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    if (heartbeat_) heartbeat_->ThrowAnyFault();
    if (std::chrono::steady_clock::now() - start < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

void World::AwaitUser(FunctionRef<void()> action) const {
  const StateScope awaiting(heartbeat_.get(), Heartbeat::State::kAwaitingUser, kAllRanks, {});
  action();
}

std::string World::Broadcast(std::string value, std::string_view what, int from) {
  if (size() == 1) return value;
  uint64_t length = value.size();
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(&length, 1, MPI_UINT64_T, from, MPI_COMM_WORLD, &request);
  Complete(*this, request, what);
  value.resize(length);
  ForEachPiece(length, [&](size_t first, int count) {
    MPI_Ibcast(&value[first], count, MPI_CHAR, from, MPI_COMM_WORLD, &request);
    Complete(*this, request, what);
  });
  return value;
}

std::vector<std::string> World::Gather(const std::string& value, std::string_view what) {
  constexpr int kTag = 1;  // The transport has 0.
  if (size() == 1) return {value};
  const uint64_t length = value.size();
  std::vector<uint64_t> lengths(is_coordinator() ? size() : 0);
  std::vector<MPI_Request> requests(1);
  MPI_Igather(&length, 1, MPI_UINT64_T, lengths.data(), 1, MPI_UINT64_T, 0, MPI_COMM_WORLD,
              requests.data());
  Complete(*this, requests.front(), what);

  std::vector<std::string> values(lengths.size());
  if (is_coordinator()) {
    values[0] = value;
  } else {
    ForEachPiece(length, [&](size_t first, int count) {
      MPI_Isend(&value[first], count, MPI_CHAR, 0, kTag, MPI_COMM_WORLD, &requests.emplace_back());
    });
  }
  for (int rank = 1; rank < std::ssize(values); ++rank) {
    values[rank].resize(lengths[rank]);
    ForEachPiece(lengths[rank], [&](size_t first, int count) {
      MPI_Irecv(&values[rank][first], count, MPI_CHAR, rank, kTag, MPI_COMM_WORLD,
                &requests.emplace_back());
    });
  }
  for (MPI_Request& request : requests) Complete(*this, request, what);
  return values;
}

std::vector<std::string> World::AllGather(const std::string& value, std::string_view what) {
  std::string joined;
  for (const std::string& one : Gather(value, what)) {
    const uint64_t length = one.size();
    joined.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(one);
  }
  joined = Broadcast(std::move(joined), what);
  std::vector<std::string> values;
  for (size_t at = 0; at < joined.size();) {
    uint64_t length = 0;
    std::memcpy(&length, &joined[at], sizeof(length));
    values.push_back(joined.substr(at + sizeof(length), length));
    at += sizeof(length) + length;
  }
  return values;
}

std::optional<int> World::FirstRank(bool holds, std::string_view what) {
  int first = holds ? rank_ : size();
  if (size() > 1) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD, &request);
    Complete(*this, request, what);
  }
  return first < size() ? std::optional(first) : std::nullopt;
}

void World::Merge(std::span<double> entries, std::string_view what) {
  if (size() == 1) return;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, entries.data(), static_cast<int>(entries.size()), MPI_DOUBLE,
                 MPI_SUM, MPI_COMM_WORLD, &request);
  Complete(*this, request, what);
}

void World::Together(FunctionRef<void()> action, std::string_view what) {
  constexpr char kBadInput = 'u';
  constexpr char kFailure = 'f';
  std::string outcome;
  try {
    action();
  } catch (const UserError& error) {
    outcome = kBadInput + std::string(error.what());
  } catch (const std::exception& error) {
    outcome = kFailure + std::string(error.what());
  }
  const std::optional<int> failed = FirstRank(!outcome.empty(), what);
  if (!failed) return;
  outcome = Broadcast(std::move(outcome), what, *failed);
  const std::string origin = *failed == 0 ? "" : Name(*failed) + ": ";
  throw SharedError(origin + outcome.substr(1), outcome[0] == kBadInput);
}

void World::RequireSame(const std::string& value, std::string_view what, std::string_view fix) {
  const std::string awaited = fmt::format("each rank's {}", what);
  const std::optional<int> other = FirstRank(Broadcast(value, awaited) != value, awaited);
  if (!other) return;
  throw SharedError(fmt::format("{} has another {} than {}; {}", Name(*other), what, Name(0), fix),
                    true);
}

void World::Abort(int status, std::string_view message) const {
  // MPI_Abort talks to the launcher, which a host that is cut off cannot reach.
  constexpr unsigned kLastSeconds = 2;
  while (aborting_.test_and_set()) pause();
  EndLauncherIfStuck();
  alarm(kLastSeconds);
  ReportError(size() == 1 ? std::string(message) : fmt::format("{}: {}", Name(rank_), message));
  if (uses_mpi_) MPI_Abort(MPI_COMM_WORLD, status);
  std::_Exit(status);
}

}  // namespace deeppipe
