// Builds the order of each named schedule, such as 1F1B. They work for any number of ranks, chunks
// and micro-batches.
#pragma once

#include <vector>

#include "parallel/plan/pipeline.h"
#include "proto/config.pb.h"

namespace deeppipe {

// The named schedules are all of these but `AUTO`, which is a search.
using Schedule = proto::PipelineConfig::Schedule;
inline constexpr Schedule kAutoSchedule = proto::PipelineConfig::AUTO;

// Of two that are equally fast, the search takes the earlier one.
std::vector<Schedule> NamedSchedules();

// The most chunks that are tried for a named schedule, unless the user asks for more.
inline constexpr int kMaxNamedChunks = 8;

Placement PlacementOf(Schedule schedule);
// Only zb_v is bound to a count, 2. With several chunks, 1f1b is interleaved.
bool AllowsChunks(Schedule schedule, int chunks);
// What a schedule takes when nobody says, from a chain of `units`.
int DefaultChunks(Schedule schedule, int ranks, int units);

// The pipeline must be placed as the schedule wants. With recomputation, no backward is split.
Order NamedOrder(Schedule schedule, const Pipeline& pipeline);

// One micro-batch at a time, or one run of them, on any placement. No order holds less.
Order SerialOrder(const Pipeline& pipeline);

// Forward passes alone, on any placement.
Order ForwardOrder(const Pipeline& pipeline);

}  // namespace deeppipe
