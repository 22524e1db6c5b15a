// Muon, one matrix at a time, so that its rounds stay in cache.

#include <numeric>
#include <utility>

#include "runtime/cpu/gemm/gemm.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/gemm/muon.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// Leaves the update in place of the gradients, and returns its sum of squares.
double AddMomentum(const MuonMatrix& matrix, float gradient_scale, int64_t first, int size) {
  float* gradients = matrix.gradients + first;
  float* momentum = matrix.momentum + first;
  const Vector kept = Splat(kMuonMomentum);
  const Vector fresh = Splat((1 - kMuonMomentum) * gradient_scale);
  Vector squares = Zeros();
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector g = fresh * Read(gradients + i, count);
    const Vector m = hn::MulAdd(kept, Read(momentum + i, count), g);
    const Vector update = hn::MulAdd(kept, m, g);
    squares = hn::MulAdd(update, update, squares);
    Write(m, momentum + i, count);
    Write(update, gradients + i, count);
  });
  return Total(squares);
}

void MoveScaled(float* from, float scale, Bf16* to, int size) {
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Write(Splat(scale) * Read(from + i, count), to + i, count);
    Write(Zeros(), from + i, count);
  });
}

void PolynomialRows(const MuonRoom& room, int first, int end) {
  for (int row = first; row < end; ++row) {
    Bf16* gram = room.gram.Row<Bf16>(row);
    const float* square = room.square.Row<float>(row);
    const float diagonal =
        kNewtonSchulzA + kNewtonSchulzB * ToFloat(gram[row]) + kNewtonSchulzC * square[row];
    ForEachVector(room.gram.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector second = Splat(kNewtonSchulzC) * Read(square + i, count);
      Write(hn::MulAdd(Splat(kNewtonSchulzB), Read(gram + i, count), second), gram + i, count);
    });
    gram[row] = ToBf16(diagonal);
  }
}

void ApplyRun(const MuonArgs& args, const MuonMatrix& matrix, const Bf16* x, int64_t first,
              int size) {
  const float rate = args.scalars->lr * matrix.lr_scale;
  const Vector decay = Splat(1 - rate * args.weight_decay);
  const Vector step = Splat(rate * args.shape.UpdateScale());
  float* weights = matrix.weights + first;
  auto* rounded = static_cast<Bf16*>(matrix.bf16_weights);
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector w =
        hn::NegMulAdd(step, Read(x + first + i, count), decay * Read(weights + i, count));
    Write(w, weights + i, count);
    if (rounded != nullptr) Write(w, rounded + first + i, count);
  });
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(AddMomentum);
HWY_EXPORT(MoveScaled);
HWY_EXPORT(PolynomialRows);
HWY_EXPORT(ApplyRun);

void Orthogonalize(MuonRoom& room, Gemm& gemm, ThreadPool& pool) {
  const bool tall = room.x.rows > room.x.cols;
  const Matrix gram = {room.gram};
  for (int round = 0; round < kNewtonSchulzRounds; ++round) {
    gemm.Run({.a = {room.x, tall}, .b = {room.x, !tall}, .c = room.gram});
    gemm.Run({.a = gram, .b = gram, .c = room.square});
    pool.Run(room.gram.rows, room.gram.size(), [&](const Share& share) {
      HWY_DYNAMIC_DISPATCH(PolynomialRows)(room, share.first, share.last);
    });
    const Matrix x = {room.x};
    gemm.Run({.a = tall ? x : gram, .b = tall ? gram : x, .c = room.next});
    std::swap(room.x, room.next);
  }
}

}  // namespace

void Muon(const MuonArgs& args, Gemm& gemm, ThreadPool& pool) {
  const MuonShape shape = args.shape;
  Arena arena(args.room);
  MuonRoom room(arena, shape);
  const auto for_each_run = [&](FunctionRef<void(int64_t first, int size)> body) {
    pool.Run(shape.runs(), shape.size(), [&](const Share& share) {
      for (int64_t run = share.first; run < share.last; ++run) {
        const int64_t first = run * kMaxSegmentSize;
        body(first, static_cast<int>(std::min<int64_t>(kMaxSegmentSize, shape.size() - first)));
      }
    });
  };
  for (const MuonMatrix& matrix : std::span(args.matrices, args.count)) {
    if (args.scalars->skip != 0) {
      std::fill_n(matrix.gradients, shape.size(), 0.0F);
      continue;
    }
    for_each_run([&](int64_t first, int size) {
      room.sums[first / kMaxSegmentSize] =
          HWY_DYNAMIC_DISPATCH(AddMomentum)(matrix, args.scalars->gradient_scale, first, size);
    });
    const double norm = std::sqrt(std::accumulate(room.sums, room.sums + shape.runs(), 0.0));
    const float scale = 1 / std::max(static_cast<float>(norm), kMuonLeastNorm);
    for_each_run([&](int64_t first, int size) {
      HWY_DYNAMIC_DISPATCH(MoveScaled)
      (matrix.gradients + first, scale, room.x.Row<Bf16>() + first, size);
    });
    Orthogonalize(room, gemm, pool);
    for_each_run([&](int64_t first, int size) {
      HWY_DYNAMIC_DISPATCH(ApplyRun)(args, matrix, room.x.Row<Bf16>(), first, size);
    });
  }
}

}  // namespace deeppipe::cpu
#endif
