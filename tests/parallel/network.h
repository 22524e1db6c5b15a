// A transport between threads that is as unhelpful as the contract allows.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "parallel/comm/transport.h"
#include "runtime/cpu/cpu.h"

namespace deeppipe {

// No send is buffered, and a rank moves one group at a time, which ends as a whole. A late network
// moves bytes only when every rank is blocked, so it reads a send's slot as late as can be; an
// early one moves them as soon as both ends are posted, so it overwrites a receive's slot as early
// as can be.
class Network {
 public:
  struct Group {
    std::vector<int> ids;
    std::vector<Transfer> unmoved;
    std::optional<AddInOrderArgs> sum;
  };

  Network(int ranks, bool late) : queues_(ranks), late_(late), running_(ranks) {}

  void Post(int rank, Group group) {
    const std::lock_guard lock(mutex_);
    queues_[rank].push_back(std::move(group));
    while (!late_ && MoveOne()) continue;
  }

  // For the rank's transfer `id`, or for all of them if that is -1.
  void Wait(int rank, int id) {
    std::unique_lock lock(mutex_);
    const auto has_it = [&](const Group& group) {
      return id < 0 || std::ranges::count(group.ids, id) > 0;
    };
    while (std::ranges::any_of(queues_[rank], has_it)) {
      if (deadlocked_) throw std::runtime_error("deadlock");
      const int moves = moves_;
      ++blocked_;
      Unblock();
      moved_.wait(lock, [&] { return moves_ != moves || deadlocked_; });
    }
  }

  void Leave() {
    const std::lock_guard lock(mutex_);
    if (--running_ > 0) Unblock();
  }

 private:
  void Unblock() {
    if (blocked_ < running_ || MoveOne()) return;
    deadlocked_ = true;
    moved_.notify_all();
  }

  bool MoveOne() {
    for (int rank = 0; rank < std::ssize(queues_); ++rank) {
      if (queues_[rank].empty() || !Advance(rank)) continue;
      ++moves_;
      blocked_ = 0;
      moved_.notify_all();
      return true;
    }
    return false;
  }

  bool Advance(int rank) {
    Group& group = queues_[rank].front();
    if (group.unmoved.empty()) {
      if (group.sum) backend_->AddInOrder(*group.sum);
      queues_[rank].pop_front();
      return true;
    }
    for (auto send = group.unmoved.begin(); send != group.unmoved.end(); ++send) {
      if (!send->send || queues_[send->peer].empty()) continue;
      std::vector<Transfer>& other = queues_[send->peer].front().unmoved;
      const auto receive =
          std::ranges::find_if(other, [&](auto& one) { return !one.send && one.peer == rank; });
      if (receive == other.end()) continue;
      EXPECT_EQ(send->data.size(), receive->data.size());
      EXPECT_EQ(send->closing, receive->closing);
      std::copy_n(send->data.begin(), std::min(send->data.size(), receive->data.size()),
                  receive->data.begin());
      other.erase(receive);
      group.unmoved.erase(send);
      return true;
    }
    return false;
  }

  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1);
  std::mutex mutex_;
  std::condition_variable moved_;
  std::vector<std::deque<Group>> queues_;
  bool late_;
  int running_;
  int blocked_ = 0;
  int moves_ = 0;
  bool deadlocked_ = false;
};

class Port : public Transport {
 public:
  Port(Network& network, int rank) : network_(network), rank_(rank) {}
  ~Port() override { network_.Leave(); }
  void Reserve(int /*count*/) override {}
  void StartGroup(std::span<const Transfer> group) override {
    Network::Group posted = {.unmoved = {group.begin(), group.end()}};
    for (const Transfer& transfer : group) posted.ids.push_back(transfer.id);
    network_.Post(rank_, std::move(posted));
  }
  void StartSum(int id, const AddInOrderArgs& sum) override {
    network_.Post(rank_, {{id}, {}, sum});
  }
  void Await(int id) override { network_.Wait(rank_, id); }
  void Poll() override {}
  void Finish() override { network_.Wait(rank_, -1); }

 private:
  Network& network_;
  int rank_;
};

}  // namespace deeppipe
