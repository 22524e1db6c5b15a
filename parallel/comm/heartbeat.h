// Exchanges signs of life between ranks, on a thread of its own, so that a slow rank is not taken
// for a dead one.
#pragma once

#include <mpi.h>

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "parallel/comm/world.h"
#include "runtime/work_clock.h"

namespace deeppipe {

// A rank beats while it computes or waits for another, so one that is dead, frozen, cut off or
// stuck in a system call falls silent. The coordinator watches every rank, and they all watch it.
// Beats also say whether their sender got anything done, which exposes a job in which all ranks
// wait.
//
// A fault is thrown from the rank's wait. If it has not ended the process a moment later, this
// thread does.
class Heartbeat {
 public:
  // A collective.
  explicit Heartbeat(const World& world);
  // Blocks until every rank has come this far.
  ~Heartbeat();
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  // What the rank is doing. `what` must last until the next call.
  enum class State : uint8_t { kWorking, kWaiting, kAwaitingUser, kLeaving };
  void Enter(State state, int peer = World::kAllRanks, std::string_view what = {});
  void ThrowAnyFault();

 private:
  struct Beat {
    bool worked = false;  // The coordinator answers for all ranks.
    bool last = false;
  };
  struct Peer {
    int rank = 0;
    double silent_seconds = 0;
    bool left = false;  // It has sent its last beat.
    Beat sent;
    MPI_Request send = MPI_REQUEST_NULL;
  };

  void Watch();
  bool HasWorked();
  bool Receive();
  bool Exchange(State state, bool worked);
  std::string FindFault(double interval) const;
  std::string Awaited() const;

  const World& world_;
  WorkingThread main_thread_;
  MPI_Comm channel_ = MPI_COMM_NULL;

  // The thread's own.
  std::vector<Peer> peers_;
  double idle_seconds_ = 0;  // Since any rank is known to have worked.
  double cpu_seconds_ = 0;
  bool sent_last_ = false;

  std::mutex mutex_;
  std::condition_variable leaving_;
  State state_ = State::kWorking;
  bool changed_ = false;
  int awaited_peer_ = World::kAllRanks;
  std::string_view awaited_;
  std::string fault_;

  std::thread thread_;
};

}  // namespace deeppipe
