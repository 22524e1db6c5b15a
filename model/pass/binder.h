// Hands a part of the model the tensors that it works on. Given no memory, it only counts their
// bytes, so the code that uses the memory is also the code that says how much is needed.
#pragma once

#include <array>
#include <span>

#include "model/pass/batch.h"
#include "model/spec/spec.h"
#include "runtime/arena.h"

namespace deeppipe {

enum class Lifetime : uint8_t {
  kFromForward,   // Written in F, and kept until W ends.
  kFromBackward,  // Written in B, and kept until W ends.
  kWithinPass,    // Used within one F, or within one B.
  // The rest are for a window's slices.
  kForLaterSlices,  // As kFromForward, but only under recomputation, which keeps nothing of that.
  kOverWindow,      // All the slices share it: in training through their B, and otherwise their F.
};

template <typename T>
struct ByLifetime {
  T from_forward = {};
  T from_backward = {};
  T within_pass = {};
  T for_later_slices = {};
  T over_window = {};
};

// Each tensor takes the memory of a full micro-batch, and has the rows of the present one.
class Binder {
 public:
  Binder(const ModelSpec& spec, Stack stack) : spec_(spec), stack_(stack) {}
  Binder(const ModelSpec& spec, Stack stack, const Batch& batch,
         const ByLifetime<std::span<std::byte>>& memory)
      : spec_(spec),
        stack_(stack),
        rows_(batch.side(stack).rows),
        source_rows_(batch.encoder.rows),
        arenas_{Arena(memory.from_forward), Arena(memory.from_backward), Arena(memory.within_pass),
                Arena(memory.for_later_slices), Arena(memory.over_window)} {}

  Stack stack() const { return stack_; }

  Tensor Operand(Lifetime lifetime, int cols) {
    return Take(lifetime, spec_.precision, rows_, cols);
  }
  Tensor Floats(Lifetime lifetime, int cols) { return Take(lifetime, DType::kF32, rows_, cols); }
  // A tensor with a row for each head of each row.
  Tensor ByHead(Lifetime lifetime, DType dtype, int heads, int cols) {
    return Tensor::Dense(Take(lifetime, dtype, rows_, heads * cols).data, dtype, rows_ * heads,
                         cols);
  }
  // An operand with a row for each of the encoder's.
  Tensor SourceOperand(Lifetime lifetime, int cols) {
    return Take(lifetime, spec_.precision, source_rows_, cols);
  }

  std::span<std::byte> Bytes(Lifetime lifetime, int64_t bytes) {
    return {arenas_[static_cast<int>(lifetime)].TakeBytes(bytes), static_cast<size_t>(bytes)};
  }

  ByLifetime<int64_t> used() const {
    return {arenas_[0].used(), arenas_[1].used(), arenas_[2].used(), arenas_[3].used(),
            arenas_[4].used()};
  }

 private:
  Tensor Take(Lifetime lifetime, DType dtype, int rows, int cols) {
    return arenas_[static_cast<int>(lifetime)].Take(dtype, spec_.capacity, cols).Rows(0, rows);
  }

  const ModelSpec& spec_;
  Stack stack_;
  int rows_ = 0;
  int source_rows_ = 0;
  std::array<Arena, 5> arenas_;
};

}  // namespace deeppipe
