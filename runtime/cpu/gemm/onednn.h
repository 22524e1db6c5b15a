// Plain matrix products by oneDNN, on the calling thread alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/cpu/gemm/product.h"

namespace deeppipe::cpu {

// The best instructions that the processor has and that ONEDNN_MAX_CPU_ISA allows.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512, kAvx512Bf16, kAmx };
Isa DetectIsa();

// Keeps the primitives of the shapes that it has seen. One thread uses it at a time.
class OneDnn {
 public:
  static constexpr int64_t kScratchBytes = 2 << 20;

  OneDnn();
  ~OneDnn();
  OneDnn(const OneDnn&) = delete;
  OneDnn& operator=(const OneDnn&) = delete;

  // Computes a plain product, with kScratchBytes at `scratch`. Returns false, having done nothing,
  // if oneDNN has no fast implementation of it here.
  bool Multiply(const Product& product, std::byte* scratch);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace deeppipe::cpu
