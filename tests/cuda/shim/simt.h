// Runs a CUDA grid on the CPU, with a fiber for each thread.
//
// Threads run in the worst order that the hardware allows. Each runs alone until it must wait for
// its warp, and each warp until it must wait for its block. The order alternates between ascending
// and descending.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;
// NOLINTEND(readability-identifier-naming)

namespace deeppipe::simt {

inline constexpr int kLanes = 32;

struct Shape {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

void RunGrid(const Shape& shape, const std::function<void()>& thread);

// The rest is for the threads of a running grid.

// Exactly as large as the launch asked, and full of NaN when a block starts.
void* SharedMemory();
void MeetBlock();

// Waits for the warp. When all lanes are there, `combine` runs once on what each has brought.
using Parcels = std::array<void*, kLanes>;
void MeetWarp(void* parcel, void (*combine)(const Parcels&));

// The destination turns to NaN at once, and gets its 16 bytes only when this thread waits.
void StartCopy(void* to, const void* from);
void FinishCopies();

}  // namespace deeppipe::simt
