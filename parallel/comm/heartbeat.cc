#include "parallel/comm/heartbeat.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace deeppipe {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kTag = 0;
constexpr double kLongestInterval = 0.5;
constexpr double kGraceSeconds = 1;

bool HasEnded(MPI_Request& request) {
  int ended = 0;
  MPI_Test(&request, &ended, MPI_STATUS_IGNORE);
  return ended != 0;
}

}  // namespace

Heartbeat::Heartbeat(const World& world) : world_(world) {
  MPI_Comm_dup(MPI_COMM_WORLD, &channel_);
  // A beat that cannot be delivered is only silence.
  MPI_Comm_set_errhandler(channel_, MPI_ERRORS_RETURN);
  for (int rank = 0; rank < world.size(); ++rank) {
    if ((rank == 0) != world.is_coordinator()) peers_.push_back({.rank = rank});
  }
  thread_ = std::thread([this] { Watch(); });
}

Heartbeat::~Heartbeat() {
  Enter(State::kLeaving, World::kAllRanks, "the job's end");
  leaving_.notify_one();
  thread_.join();
}

void Heartbeat::Enter(State state, int peer, std::string_view what) {
  const std::scoped_lock lock(mutex_);
  state_ = state;
  changed_ = true;
  awaited_peer_ = peer;
  awaited_ = what;
}

void Heartbeat::ThrowAnyFault() {
  const std::scoped_lock lock(mutex_);
  if (!fault_.empty()) throw std::runtime_error(fault_);
}

bool Heartbeat::HasWorked() {
  constexpr double kNoiseSeconds = 1e-3;
  const double used = WorkingThread::TotalSeconds();
  const bool ran = used > cpu_seconds_ + kNoiseSeconds;
  if (ran) cpu_seconds_ = used;
  return std::exchange(changed_, false) || state_ == State::kAwaitingUser ||
         (state_ == State::kWorking && ran);
}

// Returns whether any beat told of work.
bool Heartbeat::Receive() {
  // A probe that finds nothing also advances MPI, so a later one may succeed.
  constexpr int kMisses = 8;
  bool worked = false;
  for (int misses = 0; misses < kMisses;) {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, kTag, channel_, &found, &status);
    if (found == 0) {
      ++misses;
      continue;
    }
    Beat beat;
    MPI_Recv(&beat, sizeof(beat), MPI_BYTE, status.MPI_SOURCE, kTag, channel_, MPI_STATUS_IGNORE);
    Peer& peer = peers_[world_.is_coordinator() ? status.MPI_SOURCE - 1 : 0];
    peer.silent_seconds = 0;
    peer.left = beat.last;
    worked = worked || beat.worked;
  }
  return worked;
}

// The coordinator's last beat follows everyone else's. Returns whether all have been exchanged.
bool Heartbeat::Exchange(State state, bool worked) {
  const bool any_worked = Receive() || worked;
  if (any_worked) idle_seconds_ = 0;
  const bool all_left = std::ranges::all_of(peers_, &Peer::left);
  bool all_sent = true;
  for (Peer& peer : peers_) all_sent = HasEnded(peer.send) && all_sent;
  if (sent_last_) return all_sent && all_left;
  if (state == State::kWorking && !worked) return false;

  sent_last_ = state == State::kLeaving && all_sent && (all_left || !world_.is_coordinator());
  for (Peer& peer : peers_) {
    if (peer.send != MPI_REQUEST_NULL) continue;
    peer.sent = {world_.is_coordinator() ? any_worked : worked, sent_last_};
    MPI_Isend(&peer.sent, sizeof(Beat), MPI_BYTE, peer.rank, kTag, channel_, &peer.send);
  }
  return false;
}

std::string Heartbeat::Awaited() const {
  if (awaited_.empty()) return "its heartbeat";
  if (awaited_peer_ == World::kAllRanks) return std::string(awaited_);
  return fmt::format("{}, with {}", awaited_, world_.Name(awaited_peer_));
}

std::string Heartbeat::FindFault(double interval) const {
  const double timeout = world_.timeout_seconds();
  // Ranks 0 and 1 speak first, so that a large job usually ends with one message.
  const double patience = timeout + 2 * interval + (world_.rank() > 1 ? kGraceSeconds : 0);
  for (const Peer& peer : peers_) {
    if (peer.left || peer.silent_seconds < patience) continue;
    return fmt::format(
        "no answer from {} in {} s, waiting for {}. It is dead, frozen or cut off: check its host, "
        "then run the same command to resume",
        world_.Name(peer.rank), timeout, Awaited());
  }
  if (state_ != State::kWaiting || idle_seconds_ < patience + 2 * kGraceSeconds) return "";
  return fmt::format(
      "no rank has made progress in {} s, waiting for {}. Check the devices and their links; if "
      "they are only slow, raise runtime.timeout_seconds",
      timeout, Awaited());
}

void Heartbeat::Watch() {
  auto before = std::chrono::steady_clock::now();
  double leaving_interval = 2e-4;
  std::unique_lock lock(mutex_);
  while (fault_.empty()) {
    const double interval = std::min(world_.timeout_seconds() / 10, kLongestInterval);
    if (state_ == State::kLeaving) {
      leaving_interval = std::min(1.25 * leaving_interval, interval);
      leaving_.wait_for(lock, Seconds(leaving_interval));
    } else {
      leaving_.wait_for(lock, Seconds(interval));
    }
    // Time for which this process was itself suspended is nobody's silence.
    const auto now = std::chrono::steady_clock::now();
    const double elapsed = std::min(Seconds(now - before).count(), interval + kGraceSeconds);
    before = now;
    for (Peer& peer : peers_) peer.silent_seconds += elapsed;
    const bool worked = HasWorked();
    idle_seconds_ += elapsed;

    const State state = state_;
    lock.unlock();
    if (Exchange(state, worked)) return;
    lock.lock();
    fault_ = FindFault(interval);
  }
  lock.unlock();
  std::this_thread::sleep_for(Seconds(kGraceSeconds));
  world_.Abort(EXIT_FAILURE, fault_);
}

}  // namespace deeppipe
