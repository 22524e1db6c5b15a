// Moves a rank's messages, in the order in which they are started.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "parallel/comm/world.h"
#include "runtime/backend.h"

namespace deeppipe {

struct Transfer {
  int id = 0;  // Below the reserved count, and unique until the next Finish.
  bool send = false;
  int peer = 0;               // A rank of the world, never this one.
  std::span<std::byte> data;  // In the back end's memory.
  // For errors: "the activations of stage 3, micro-batch 5". It lasts until Finish.
  const char* description = "";
  // Whether no pass is left to run beside it, so that it may use all of the device. Both its ends
  // must agree on that, and so must its group.
  bool closing = false;
};

// No send is buffered, and messages between two ranks match in order, without tags. A wait that
// outlasts the world's timeout throws an error that names the rank, the peer and the transfer.
class Transport {
 public:
  virtual ~Transport() = default;

  // Makes room for ids below `count`. It never shrinks.
  virtual void Reserve(int count) = 0;
  // Begins once the back end has done all work queued so far. It does not block. The transfers of a
  // group move at once, so none of them waits for another.
  virtual void StartGroup(std::span<const Transfer> group) = 0;
  void Start(const Transfer& transfer) { StartGroup({&transfer, 1}); }
  // Adds once the transfers started so far have ended, and before any later one begins. It counts
  // as a transfer with this id.
  virtual void StartSum(int id, const AddInOrderArgs& sum) = 0;
  // Work queued on the back end from now on runs after this transfer has ended.
  virtual void Await(int id) = 0;
  // Lets transfers advance. Compute calls it often, also while a graph is being recorded.
  virtual void Poll() = 0;
  // Blocks until every transfer and all queued work have ended. It counts as a Synchronize.
  virtual void Finish() = 0;
  // What to tell a user whose replicas span hosts, if anything.
  virtual std::string ReplicaWarning() const { return ""; }
};

// All ranks call these together.
std::unique_ptr<Transport> MakeMpiTransport(World& world, Backend& cpu_backend);
std::unique_ptr<Transport> MakeNcclTransport(World& world, Backend& cuda_backend);

}  // namespace deeppipe
