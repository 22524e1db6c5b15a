// Puts an order's tasks, and the messages between them, into one sequence for all ranks.
#pragma once

#include <vector>

#include "parallel/plan/pipeline.h"

namespace deeppipe {

// Sends use this many slots in turn, so compute stalls only for a peer that is this far behind.
inline constexpr int kSendSlots = 4;

struct SequenceEntry {
  Task task;
  bool is_message = false;  // If so, it is the transfer of the task's result.
};

// The stage that takes the task's result, or -1.
int ConsumerOf(const Pipeline& pipeline, const Task& task);

// Plays the order through, with each rank moving one message at a time. A message leaves when both
// its ranks are free, and of several that wait, the one that is needed first does. Tasks are
// listed as they end, and messages as they begin, so each entry waits only for earlier ones.
std::vector<SequenceEntry> GlobalSequence(const Pipeline& pipeline, const Order& order);

}  // namespace deeppipe
