// Adds the gradients that a ring's replicas have of a shard into its owner's, through an inbox of
// bounded size.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "parallel/comm/transport.h"

namespace deeppipe {

// It goes in rounds. In each, a replica sends the next piece of every other's shard, receives a
// piece of its own from each, and adds those up in the replicas' order. All replicas know every
// shard's size, so they agree on the rounds.
class GradientExchange {
 public:
  struct Options {
    int place = 0;  // This replica's, in the ring.
    int64_t piece_bytes = 0;
  };

  // `group` has a send and a receive for each other replica, in the order of the ring, from the
  // next for the sends and from the one before for the receives. Each receive names this replica's
  // shard.
  GradientExchange(std::span<const Transfer> group, const Options& options);

  int64_t InboxBytes() const { return (replicas_ - 1) * stride_; }
  // The most that Start uses.
  int ids() const { return rounds_ * (2 * replicas_ - 1); }

  // Uses the ids from `first_id` on, and adds to `started` those that later work must await.
  void Start(Transport& transport, int first_id, std::span<std::byte> inbox,
             std::vector<int>& started);

 private:
  std::span<std::byte> Piece(std::span<std::byte> shard, int round) const;

  Options options_;
  std::vector<Transfer> whole_;
  std::vector<Transfer> round_;
  std::span<std::byte> own_;
  int replicas_;
  int rounds_ = 0;
  int64_t stride_ = 0;  // Between two senders' places in the inbox.
};

}  // namespace deeppipe
