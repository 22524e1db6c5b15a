// Computes the three matrix products of a linear layer. It chooses between our kernel and oneDNN's,
// and divides the work among threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/arena.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cpu/gemm/onednn.h"
#include "runtime/cpu/gemm/product.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/operations.h"

namespace deeppipe::cpu {

class Gemm {
 public:
  Gemm(ThreadPool& pool, Isa isa, GemmProvider provider);

  // For each thread.
  static int64_t ScratchBytes();

  void Prefetch(std::span<const MemoryRange> ranges);
  void Linear(const LinearArgs& args);
  void LinearBackwardInput(const LinearBackwardInputArgs& args);
  void LinearBackwardWeight(const LinearBackwardWeightArgs& args);
  void Run(const Product& product);

 private:
  struct alignas(kAlignment) PerThread {
    OneDnn onednn;
    Lookahead lookahead;
  };

  bool PrefersOneDnn(const Product& product) const;
  void RunPiece(const Product& piece, bool onednn, const Share& share);

  ThreadPool& pool_;
  Isa isa_;
  GemmProvider provider_;
  std::vector<PerThread> threads_;
};

}  // namespace deeppipe::cpu
