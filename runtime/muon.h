// The operation that updates matrices by Muon, with the constants of torch.optim.Muon under its
// `match_rms_adamw`.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/arena.h"
#include "runtime/operations.h"

namespace deeppipe {

inline constexpr float kMuonMomentum = 0.95F;
inline constexpr float kMuonLeastNorm = 1e-7F;
inline constexpr int kNewtonSchulzRounds = 5;
// A round multiplies X by the polynomial with these coefficients, from the constant one up, of the
// smaller of X X^T and X^T X.
inline constexpr float kNewtonSchulzA = 3.4445F;
inline constexpr float kNewtonSchulzB = -4.775F;
inline constexpr float kNewtonSchulzC = 2.0315F;

struct MuonShape {
  int rows = 0;
  int cols = 0;

  auto operator<=>(const MuonShape&) const = default;
  int side() const { return std::min(rows, cols); }
  int64_t size() const { return int64_t{rows} * cols; }
  // The pieces in which a matrix's norm is summed.
  int runs() const { return static_cast<int>(CeilDiv(size(), kMaxSegmentSize)); }
  // It gives an orthogonal update the size that AdamW's usually has.
  float UpdateScale() const { return 0.2F * std::sqrt(static_cast<float>(std::max(rows, cols))); }
  double Flops() const {
    return 2.0 * kNewtonSchulzRounds * side() * side() * (2.0 * std::max(rows, cols) + side());
  }
};

// All four are dense.
struct MuonMatrix {
  float* weights;
  float* gradients;
  float* momentum;
  void* bf16_weights;  // Optional: receives the new weights, rounded.
  float lr_scale;
};

// With g = gradient_scale * gradient, rate = lr * lr_scale and k = kMuonMomentum:
//   m = k m + (1 - k) g;  u = k m + (1 - k) g
//   X = u / its norm, in bf16, which the Newton-Schulz rounds then make nearly orthogonal
//   w = (1 - rate weight_decay) w - rate UpdateScale() X
// It clears the gradients. A matrix's result does not depend on the others, nor on the room.
struct MuonArgs {
  const MuonMatrix* matrices = nullptr;
  int count = 0;
  MuonShape shape;  // Of each.
  const AdamScalars* scalars = nullptr;
  float weight_decay = 0;
  std::span<std::byte> room;  // At least MuonRoom::Bytes. With more, a GPU takes several at once.
};

// What the rounds on one matrix work in.
struct MuonRoom {
  MuonRoom(Arena& arena, MuonShape shape)
      : x(arena.Take(DType::kBf16, shape.rows, shape.cols)),
        next(arena.Take(DType::kBf16, shape.rows, shape.cols)),
        gram(arena.Take(DType::kBf16, shape.side(), shape.side())),
        square(arena.Take(DType::kF32, shape.side(), shape.side())),
        sums(arena.Take<double>(shape.runs())) {}

  static int64_t Bytes(MuonShape shape) {
    Arena counter;
    const MuonRoom room(counter, shape);
    return counter.used();
  }

  Tensor x;
  Tensor next;
  Tensor gram;  // The polynomial then takes its place.
  Tensor square;
  double* sums;
};

}  // namespace deeppipe
