// The ranks of a job, and the small messages that keep them in step.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/function_ref.h"

namespace deeppipe {

class Heartbeat;

// Thrown on every rank at once by World::Together, so one of them can report it.
class SharedError : public std::runtime_error {
 public:
  SharedError(const std::string& message, bool bad_input)
      : std::runtime_error(message), bad_input_(bad_input) {}
  bool bad_input() const { return bad_input_; }

 private:
  bool bad_input_;
};

// Holds MPI open. A process that no launcher started is a world of one, and does not start MPI.
// All ranks call each collective in the same order, and no wait outlasts a silent rank's timeout.
class World {
 public:
  static constexpr double kDefaultTimeoutSeconds = 600;
  explicit World(double timeout_seconds = kDefaultTimeoutSeconds);
  // A world of one, whatever started the process.
  struct Alone {};
  explicit World(Alone);
  // Whether a launcher started this process as another rank than the first.
  static bool IsLaterRank();
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  bool is_coordinator() const { return rank_ == 0; }
  const std::string& host(int rank) const { return hosts_[rank]; }
  // "rank 3 (node7)"
  std::string Name(int rank) const;

  double timeout_seconds() const { return timeout_seconds_; }
  void set_timeout_seconds(double seconds) { timeout_seconds_ = seconds; }

  // Polls `done` until it holds. Throws if some rank is silent for the timeout, or none makes
  // progress. `peer` is the rank awaited, if it is one rank, and `what` completes "waiting for
  // ...".
  static constexpr int kAllRanks = -1;
  void WaitUntil(FunctionRef<bool()> done, int peer, std::string_view what) const;
  // Runs input or output that may block for as long as a person or another program likes.
  void AwaitUser(FunctionRef<void()> action) const;

  // Collectives. `what` is as above. Each runs over a tree or through the coordinator, so that no
  // other rank opens a connection to every rank.
  std::string Broadcast(std::string value, std::string_view what, int from = 0);
  // Gives the coordinator every rank's value, and the other ranks nothing.
  std::vector<std::string> Gather(const std::string& value, std::string_view what);
  // Gives every rank every value. It is for small ones.
  std::vector<std::string> AllGather(const std::string& value, std::string_view what);
  // The lowest rank for which `holds` is true, if there is one.
  std::optional<int> FirstRank(bool holds, std::string_view what);
  // Each entry may differ from zero on one rank only, so the result has no order of addition.
  void Merge(std::span<double> entries, std::string_view what);
  // Runs `action`, which must not communicate. If it throws on any rank, all throw SharedError.
  void Together(FunctionRef<void()> action, std::string_view what);
  // If a rank's value differs from the coordinator's, all throw SharedError for bad input.
  void RequireSame(const std::string& value, std::string_view what, std::string_view fix);

  // Reports an error that only this rank knows of, and ends every rank now. Any thread may call it.
  [[noreturn]] void Abort(int status, std::string_view message) const;

 private:
  bool uses_mpi_;
  int rank_ = 0;
  std::vector<std::string> hosts_;
  std::atomic<double> timeout_seconds_;
  mutable std::atomic_flag aborting_;
  std::unique_ptr<Heartbeat> heartbeat_;  // Null in a world of one.
};

// Writes to standard error, and to the rank's log.
void ReportError(std::string_view message);

}  // namespace deeppipe
