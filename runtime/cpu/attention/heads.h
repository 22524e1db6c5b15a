// Attention's kernels. Each computes some heads, and picks its instruction set at run time.
//
// The short and the long one hold scores transposed, a key to a row and a query to a lane, so a
// softmax needs no sum across lanes. A block has a fixed number of queries, which keeps memory
// linear in the length.
#pragma once

#include <cstdint>

#include "runtime/cpu/crew.h"
#include "runtime/operations.h"

namespace deeppipe::cpu {

// The items of a share count heads, sequence after sequence. They are heads of queries in
// ShortForward. Elsewhere each is a head of keys, with its group of query heads.
void ShortForward(const AttentionArgs& args, const Share& share);
void ShortBackward(const AttentionBackwardArgs& args, const Share& share);
// For heads of queries, all of one sequence. That has one query, and no dropout. It needs less
// scratch than ShortForward.
void SingleForward(const AttentionArgs& args, const Share& share);
// These two take a share from `crew`, and no dropout.
void LongForward(const AttentionArgs& args, const Share& share, Crew& crew);
void LongBackward(const AttentionBackwardArgs& args, const Share& share, Crew& crew);

// For each thread, given the most keys of a sequence and the width of a head.
int64_t ShortScratchBytes(int keys, int width);
int64_t LongScratchBytes(int keys, int width);

}  // namespace deeppipe::cpu
