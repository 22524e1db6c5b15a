// The passes over flat buffers: the gradient norm, AdamW, conversion and addition.

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/optimizer.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/blocks-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
#include <array>
#include <utility>

namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

double SumOfSquares(const float* values, int size) {
  const hn::ScalableTag<double> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  constexpr int kStep = static_cast<int>(hn::MaxLanes(doubles));
  auto even = hn::Zero(doubles);
  auto odd = hn::Zero(doubles);
  int i = 0;
  for (; i + 2 * kStep <= size; i += 2 * kStep) {
    const auto first = hn::PromoteTo(doubles, hn::LoadU(floats, values + i));
    const auto second = hn::PromoteTo(doubles, hn::LoadU(floats, values + i + kStep));
    even = hn::MulAdd(first, first, even);
    odd = hn::MulAdd(second, second, odd);
  }
  double sum = hn::GetLane(hn::SumOfLanes(doubles, even + odd));
  for (; i < size; ++i) sum += double{values[i]} * values[i];
  return sum;
}

void UpdateSegment(const AdamWArgs& args, const Segment& segment) {
  const AdamScalars scalars = *args.scalars;
  float* gradients = args.gradients + segment.first;
  if (scalars.skip != 0) {
    std::fill_n(gradients, segment.size, 0.0F);
    return;
  }
  float* weights = args.weights + segment.first;
  float* first_moments = args.first_moments + segment.first;
  float* second_moments = args.second_moments + (segment.first - segment.second_gap);
  Bf16* rounded = static_cast<Bf16*>(args.bf16_weights);
  if (rounded != nullptr) rounded += segment.first;
  auto* exact = segment.exact ? reinterpret_cast<float*>(std::exchange(rounded, nullptr)) : nullptr;
  const float rate = scalars.lr * segment.lr_scale;
  const Vector beta1 = Splat(args.beta1);
  const Vector beta2 = Splat(args.beta2);
  const Vector epsilon = Splat(args.epsilon);
  const Vector decay = Splat(segment.decays ? 1 - rate * args.weight_decay : 1);
  const Vector step = Splat(rate * scalars.correction1);
  ForEachVector(segment.size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector g = Read(gradients + i, count) * Splat(scalars.gradient_scale);
    const Vector m = hn::MulAdd(beta1, Read(first_moments + i, count), (Splat(1) - beta1) * g);
    const Vector v = hn::MulAdd(beta2, Read(second_moments + i, count), (Splat(1) - beta2) * g * g);
    const Vector direction = m / (hn::Sqrt(Splat(scalars.correction2) * v) + epsilon);
    const Vector w = hn::NegMulAdd(step, direction, decay * Read(weights + i, count));
    Write(Zeros(), gradients + i, count);
    Write(m, first_moments + i, count);
    Write(v, second_moments + i, count);
    Write(w, weights + i, count);
    if (rounded != nullptr) Write(w, rounded + i, count);
    if (exact != nullptr) Write(w, exact + i, count);
  });
}

void ConvertRun(const Tensor& from, const Tensor& to) { CopyBlock(from, to); }

void AddRun(float* sum, const float* addend, int size) {
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Write(Read(sum + i, count) + Read(addend + i, count), sum + i, count);
  });
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(SumOfSquares);
HWY_EXPORT(UpdateSegment);
HWY_EXPORT(ConvertRun);
HWY_EXPORT(AddRun);

constexpr int64_t kRun = 8192;

// Calls body(first, size) for runs that cover [0, count).
void ForEachRun(int64_t count, ThreadPool& pool, FunctionRef<void(int64_t, int)> body) {
  pool.Run(static_cast<int>(CeilDiv(count, kRun)), count / 4, [&](const Share& share) {
    for (int64_t run = share.first; run < share.last; ++run) {
      body(run * kRun, static_cast<int>(std::min(kRun, count - run * kRun)));
    }
  });
}

}  // namespace

void SumSquares(const SumSquaresArgs& args, ThreadPool& pool) {
  pool.Run(args.count, args.count * kRun, [&](const Share& share) {
    for (int i = share.first; i < share.last; ++i) {
      const Segment& segment = args.segments[i];
      args.sums[i] = HWY_DYNAMIC_DISPATCH(SumOfSquares)(args.values + segment.first, segment.size);
    }
  });
}

void AdamW(const AdamWArgs& args, ThreadPool& pool) {
  pool.Run(args.count, args.count * kRun, [&](const Share& share) {
    const auto update = HWY_DYNAMIC_DISPATCH(UpdateSegment);
    for (int i = share.first; i < share.last; ++i) update(args, args.segments[i]);
  });
}

void AddInOrder(const AddInOrderArgs& args, ThreadPool& pool) {
  ForEachRun(args.count, pool, [&](int64_t first, int size) {
    std::array<float, kRun> sum;  // NOLINT(*-member-init): the copy fills what is used.
    std::copy_n(args.Of(0) + first, size, sum.data());
    for (int place = 1; place < args.replicas; ++place) {
      HWY_DYNAMIC_DISPATCH(AddRun)(sum.data(), args.Of(place) + first, size);
    }
    std::copy_n(sum.data(), size, args.own + first);
  });
}

void Convert(const Tensor& to, const Tensor& from, ThreadPool& pool) {
  ForEachRun(from.size(), pool, [&](int64_t first, int size) {
    const auto run = [&](const Tensor& whole) {
      return Tensor::Dense(whole.data + first * SizeOf(whole.dtype), whole.dtype, 1, size);
    };
    HWY_DYNAMIC_DISPATCH(ConvertRun)(run(from), run(to));
  });
}

void Add(float* sum, const float* addend, int64_t count, ThreadPool& pool) {
  ForEachRun(count, pool, [&](int64_t first, int size) {
    HWY_DYNAMIC_DISPATCH(AddRun)(sum + first, addend + first, size);
  });
}

}  // namespace deeppipe::cpu
#endif
