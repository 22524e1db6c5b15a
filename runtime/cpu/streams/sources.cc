// Mixes a token's sources by a softmax over them, in both passes.

#include <cmath>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/streams/sources.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// Each step is taken for this many rows before the next, so that none waits for the one before it.
constexpr int kBlockRows = 8;

struct Room {
  HWY_INLINE Room(const MixSourcesArgs& args, const Share& share) {
    const int hidden = args.query.cols;
    Arena arena(share.scratch);
    key = arena.Take<float>(hidden);
    last = arena.Take<float>(hidden);
    d_key = arena.Take<float>(hidden);
    weights = arena.Take(DType::kF32, kBlockRows, args.count);
    dots = arena.Take(DType::kF32, kBlockRows, args.count);
    ForEachVector(hidden, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      Write(Read(args.query.Row<float>() + at, lanes) * Read(args.gain.Row<float>() + at, lanes),
            key + at, lanes);
    });
  }

  float* key;  // The query times the gain.
  float* last;
  float* d_key;
  Tensor weights;
  Tensor dots;
};

template <typename T, typename U>
HWY_INLINE float Dot(const T* a, const U* b, int size) {
  Vector sum = Zeros();
  ForEachVector(size, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
    sum = hn::MulAdd(Read(a + at, lanes), Read(b + at, lanes), sum);
  });
  return Total(sum);
}

template <typename T, typename U>
HWY_INLINE void CopyRow(const T* from, U* to, int size) {
  ForEachVector(size, [&](int64_t at, auto lanes)
                          DEEPPIPE_INLINED { Write(Read(from + at, lanes), to + at, lanes); });
}

// weights = exp(scores - shift). Returns their sum.
HWY_INLINE float Exponentiate(const float* scores, float shift, float* weights, int count) {
  Vector sum = Zeros();
  ForEachVector(count, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
    const Vector weight = Exp2((Read(scores + at, lanes) - Splat(shift)) * Splat(kLog2E));
    Write(weight, weights + at, lanes);
    sum += FirstOf(weight, lanes, Zeros());
  });
  return Total(sum);
}

HWY_INLINE void Score(const MixSourcesArgs& args, const float* key, int row) {
  const int hidden = args.out.cols;
  auto* scores = args.scores.Row<float>(row);
  for (int j = 0; j < args.count; ++j) {
    const float* source = args.sources.Row(j, row);
    Vector squares = Zeros();
    Vector dot = Zeros();
    ForEachVector(hidden, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      const Vector value = Read(source + at, lanes);
      squares = hn::MulAdd(value, value, squares);
      dot = hn::MulAdd(value, Read(key + at, lanes), dot);
    });
    const float inverse = 1 / std::sqrt(Total(squares) / static_cast<float>(hidden) + args.epsilon);
    scores[j] = inverse * Total(dot);
    scores[args.count + j] = inverse;
  }
}

template <typename T>
void ForwardRowsAs(const MixSourcesArgs& args, const Share& share) {
  const Room room(args, share);
  const int hidden = args.out.cols;
  const int count = args.count;
  for (int first = share.first; first < share.last; first += kBlockRows) {
    const int rows = std::min(kBlockRows, share.last - first);
    for (int row = first; row < first + rows; ++row) Score(args, room.key, row);
    float inverse_sums[kBlockRows];
    for (int i = 0; i < rows; ++i) {
      auto* scores = args.scores.Row<float>(first + i);
      const float largest = *std::max_element(scores, scores + count);
      const float sum = Exponentiate(scores, largest, room.weights.Row<float>(i), count);
      scores[args.scores.cols - 1] = largest + std::log(sum);
      inverse_sums[i] = 1 / sum;
    }
    for (int i = 0, row = first; i < rows; ++i, ++row) {
      const float* weights = room.weights.Row<float>(i);
      const float* sources = args.sources.Row(0, row);
      const int64_t stride = args.sources.stride;
      auto* out = args.out.Row<float>(row);
      ForEachVector(hidden, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
        Vector sum = Zeros();
        for (int j = 0; j < count; ++j)
          sum = hn::MulAdd(Splat(weights[j]), Read(sources + j * stride + at, lanes), sum);
        Write(sum * Splat(inverse_sums[i]), out + at, lanes);
      });
      if (args.last) CopyRow(args.sources.Row(count - 1, row), args.last.Row<T>(row), hidden);
    }
  }
}

template <typename T>
HWY_INLINE void AddRowGradients(const MixSourcesBackwardArgs& args, const Room& room, int row,
                                int place) {
  const MixSourcesArgs& forward = args.forward;
  const int hidden = args.d_out.cols;
  const float* scores = forward.scores.Row<float>(row);
  const float* weights = room.weights.Row<float>(place);
  const float* dots = room.dots.Row<float>(place);
  const float* d_out = args.d_out.Row<float>(row);
  const float* key = room.key;
  float* d_key = room.d_key;
  float mean = 0;
  for (int j = 0; j < forward.count; ++j) mean += weights[j] * dots[j];
  if (forward.last) CopyRow(forward.last.Row<T>(row), room.last, hidden);
  for (int j = 0; j < forward.count; ++j) {
    const float* source =
        forward.last && j + 1 == forward.count ? room.last : forward.sources.Row(j, row);
    float* d_source = args.d_sources.Row(j, row);
    const float inverse = scores[forward.count + j];
    const float d_dot = weights[j] * (dots[j] - mean) * inverse;
    const Vector of_out = Splat(weights[j]);
    const Vector of_key = Splat(d_dot);
    const Vector of_source = Splat(-d_dot * scores[j] * inverse / static_cast<float>(hidden));
    ForEachVector(hidden, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      const Vector value = Read(source + at, lanes);
      Vector d = hn::MulAdd(of_out, Read(d_out + at, lanes), Read(d_source + at, lanes));
      d = hn::MulAdd(of_key, Read(key + at, lanes), d);
      Write(hn::MulAdd(of_source, value, d), d_source + at, lanes);
      Write(hn::MulAdd(of_key, value, j > 0 ? Read(d_key + at, lanes) : Zeros()), d_key + at,
            lanes);
    });
  }
  ForEachVector(hidden, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
    const Vector d = Read(d_key + at, lanes);
    Write(d * Read(forward.gain.Row<float>() + at, lanes), args.d_query_rows.Row<T>(row) + at,
          lanes);
    Write(d * Read(forward.query.Row<float>() + at, lanes), args.d_gain_rows.Row<T>(row) + at,
          lanes);
  });
}

template <typename T>
void BackwardRowsAs(const MixSourcesBackwardArgs& args, const Share& share) {
  const MixSourcesArgs& forward = args.forward;
  const Room room(forward, share);
  const int hidden = args.d_out.cols;
  for (int first = share.first; first < share.last; first += kBlockRows) {
    const int rows = std::min(kBlockRows, share.last - first);
    for (int i = 0, row = first; i < rows; ++i, ++row) {
      const float* scores = forward.scores.Row<float>(row);
      const float* d_out = args.d_out.Row<float>(row);
      Exponentiate(scores, scores[forward.scores.cols - 1], room.weights.Row<float>(i),
                   forward.count);
      for (int j = 0; j < forward.count; ++j) {
        room.dots.Row<float>(i)[j] = forward.last && j + 1 == forward.count
                                         ? Dot(forward.last.Row<T>(row), d_out, hidden)
                                         : Dot(forward.sources.Row(j, row), d_out, hidden);
      }
    }
    for (int i = 0; i < rows; ++i) AddRowGradients<T>(args, room, first + i, i);
  }
}

void MixRows(const MixSourcesArgs& args, const Share& share) {
  (args.last.dtype == DType::kBf16 ? ForwardRowsAs<Bf16> : ForwardRowsAs<float>)(args, share);
}

void MixBackwardRows(const MixSourcesBackwardArgs& args, const Share& share) {
  (args.d_query_rows.dtype == DType::kBf16 ? BackwardRowsAs<Bf16> : BackwardRowsAs<float>)(args,
                                                                                           share);
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(MixRows);
HWY_EXPORT(MixBackwardRows);

}  // namespace

void MixSources(const MixSourcesArgs& args, ThreadPool& pool) {
  pool.Run(args.out.rows, args.count * args.out.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(MixRows)(args, share);
  });
}

void MixSourcesBackward(const MixSourcesBackwardArgs& args, ThreadPool& pool) {
  pool.Run(args.d_out.rows, args.forward.count * args.d_out.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(MixBackwardRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
