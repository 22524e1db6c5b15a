// Reads and writes several streams through their gates, in both passes.

#include <cmath>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/streams/streams.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/streams/gates-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// kN is the number of streams, or 0 for any. With the usual number, a row's vectors stay in
// registers.
constexpr int kUsualStreams = 4;

template <int kN>
struct Streams {
  static constexpr int kMost = kN > 0 ? kN : kMaxStreams;
  int count;
  int64_t hidden;

  template <typename Body>
  HWY_INLINE void Each(const Body& body) const {
    const int streams = kN > 0 ? kN : count;
#pragma GCC unroll 4
    for (int i = 0; i < streams; ++i) body(i);
  }
  template <typename Body>
  HWY_INLINE void EachVector(const Body& body) const {
    ForEachVector(static_cast<int>(hidden), body);
  }

  // dots[i] = stream i of `row` . `other`
  template <typename T, typename U>
  HWY_INLINE void Dots(const T* row, const U* other, float* dots) const {
    Vector sums[kMost];
    Each([&](int i) DEEPPIPE_INLINED { sums[i] = Zeros(); });
    EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      const Vector value = Read(other + at, lanes);
      Each([&](int i) DEEPPIPE_INLINED {
        sums[i] = hn::MulAdd(Read(row + i * hidden + at, lanes), value, sums[i]);
      });
    });
    Each([&](int i) DEEPPIPE_INLINED { dots[i] = Total(sums[i]); });
  }

  HWY_INLINE void Weigh(const float* row, const float* weights, float* out) const {
    Vector factors[kMost];
    Each([&](int i) DEEPPIPE_INLINED { factors[i] = Splat(weights != nullptr ? weights[i] : 1); });
    EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      Vector sum = Zeros();
      Each([&](int i) DEEPPIPE_INLINED {
        sum = hn::MulAdd(factors[i], Read(row + i * hidden + at, lanes), sum);
      });
      Write(sum, out + at, lanes);
    });
  }

  HWY_INLINE float MeanSquare(const float* row) const {
    Vector sums[kMost];
    Each([&](int i) DEEPPIPE_INLINED { sums[i] = Zeros(); });
    EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      Each([&](int i) DEEPPIPE_INLINED {
        const Vector value = Read(row + i * hidden + at, lanes);
        sums[i] = hn::MulAdd(value, value, sums[i]);
      });
    });
    Vector all = Zeros();
    Each([&](int i) DEEPPIPE_INLINED { all += sums[i]; });
    return Total(all) / static_cast<float>(count * hidden);
  }
};

template <int kN>
void ReadRowsOf(const ReadStreamsArgs& args, RowSpan rows) {
  const StreamGates& gates = args.gates;
  const Streams<kN> streams = {gates.streams, args.out.cols};
  if (gates.parts > 0) {
    for (int row = rows.first; row < rows.first + rows.length; ++row) {
      *gates.inverse_rms.Row<float>(row) =
          1 / std::sqrt(streams.MeanSquare(args.streams.Row<float>(row)) + args.epsilon);
    }
    Columns values;  // NOLINT(*-member-init): Compute fills what is used.
    Gates<kN>(gates, rows).Compute(values);
    values.Store(gates.values, rows, gates.count());
  }
  for (int row = rows.first; row < rows.first + rows.length; ++row) {
    streams.Weigh(args.streams.Row<float>(row),
                  gates.parts > 0 ? gates.values.Row<float>(row) : nullptr,
                  args.out.Row<float>(row));
  }
}

template <int kN, typename T, bool kMixes>
void WriteRowsOf(const WriteStreamsArgs& args, RowSpan rows) {
  const int n = kN > 0 ? kN : args.gates.streams;
  const Streams<kN> streams = {n, args.branch.cols};
  const int64_t hidden = streams.hidden;
  for (int row = rows.first; row < rows.first + rows.length; ++row) {
    const float* writes = args.gates.values.Row<float>(row) + n;
    const float* mix = writes + n;
    const T* branch = args.branch.Row<T>(row);
    auto* own = args.streams.Row<float>(row);
    T* operand = args.operand ? args.operand.Row<T>(row) : nullptr;
    streams.EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      const Vector added = Read(branch + at, lanes);
      Vector before[Streams<kN>::kMost];
      streams.Each([&](int i) DEEPPIPE_INLINED { before[i] = Read(own + i * hidden + at, lanes); });
      streams.Each([&](int i) DEEPPIPE_INLINED {
        Vector value = hn::MulAdd(Splat(writes[i]), added, kMixes ? Zeros() : before[i]);
        if constexpr (kMixes) {
          streams.Each([&](int j) DEEPPIPE_INLINED {
            value = hn::MulAdd(Splat(mix[j * n + i]), before[j], value);
          });
        }
        Write(value, own + i * hidden + at, lanes);
        if (operand != nullptr) Write(value, operand + i * hidden + at, lanes);
      });
    });
  }
}

template <int kN, typename T>
void WriteBackwardRowsOf(const WriteStreamsBackwardArgs& args, RowSpan rows) {
  const int n = kN > 0 ? kN : args.gates.streams;
  const Streams<kN> streams = {n, args.branch.cols};
  const int64_t hidden = streams.hidden;
  for (int row = rows.first; row < rows.first + rows.length; ++row) {
    const float* gates = args.gates.values.Row<float>(row);
    auto* d_gates = args.d_gates.Row<float>(row);
    auto* d = args.d_streams.Row<float>(row);
    streams.Dots(d, args.branch.Row<T>(row), d_gates + n);
    streams.Weigh(d, gates + n, args.d_branch.Row<float>(row));
    if (!args.gates.mixes()) continue;
    for (int j = 0; j < n; ++j) {
      streams.Dots(d, args.kept.Row<T>(row) + j * hidden, d_gates + args.gates.Mix(j, 0));
    }
    const float* mix = gates + args.gates.Mix(0, 0);
    streams.EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      Vector after[Streams<kN>::kMost];
      streams.Each([&](int i) DEEPPIPE_INLINED { after[i] = Read(d + i * hidden + at, lanes); });
      streams.Each([&](int j) DEEPPIPE_INLINED {
        Vector value = Zeros();
        streams.Each([&](int i) DEEPPIPE_INLINED {
          value = hn::MulAdd(Splat(mix[j * n + i]), after[i], value);
        });
        Write(value, d + j * hidden + at, lanes);
      });
    });
  }
}

template <int kN, typename T>
void ReadBackwardRowsOf(const ReadStreamsBackwardArgs& args, RowSpan rows) {
  const StreamGates& gates = args.gates;
  const Streams<kN> streams = {gates.streams, args.d_out.cols};
  const int64_t hidden = streams.hidden;
  for (int row = rows.first; row < rows.first + rows.length; ++row) {
    streams.Dots(args.kept.Row<T>(row), args.d_out.Row<float>(row), args.d_gates.Row<float>(row));
  }
  Columns d_gates;   // NOLINT(*-member-init): these two are filled as far as they are used.
  Columns d_logits;  // NOLINT(*-member-init)
  d_gates.Load(args.d_gates, rows, gates.count());
  float d_inverses[kLanes];
  Write(Gates<kN>(gates, rows).Backward(d_gates, d_logits), d_inverses);
  d_gates.Store(args.d_gates, rows, gates.count() + gates.parts);
  for (int lane = 0, row = rows.first; lane < rows.length; ++lane, ++row) {
    float logits[kMaxGates];
    for (int k = 0; k < args.d_logits.cols; ++k)
      logits[k] = k < gates.count() ? d_logits.at[k][lane] : 0;
    ForEachVector(args.d_logits.cols, [&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      Write(Read(logits + at, lanes), args.d_logits.Row<T>(row) + at, lanes);
    });
    const float inverse = *gates.inverse_rms.Row<float>(row);
    const Vector through_rms =
        Splat(-d_inverses[lane] * inverse * inverse * inverse / static_cast<float>(args.kept.cols));
    const float* reads = gates.values.Row<float>(row);
    const float* d_out = args.d_out.Row<float>(row);
    const T* kept = args.kept.Row<T>(row);
    auto* d = args.d_streams.Row<float>(row);
    streams.EachVector([&](int64_t at, auto lanes) DEEPPIPE_INLINED {
      const Vector from_out = Read(d_out + at, lanes);
      streams.Each([&](int i) DEEPPIPE_INLINED {
        const int64_t place = i * hidden + at;
        const Vector sum =
            hn::MulAdd(through_rms, Read(kept + place, lanes), Read(d + place, lanes));
        Write(hn::MulAdd(Splat(reads[i]), from_out, sum), d + place, lanes);
      });
    });
  }
}

// Calls body(streams, operand, rows) for blocks of up to kLanes rows. The first two only give
// types.
template <typename Body>
HWY_INLINE void InBlocks(const StreamGates& gates, DType dtype, const Share& share,
                         const Body& body) {
  const auto with = [&](auto streams, RowSpan rows) DEEPPIPE_INLINED {
    dtype == DType::kBf16 ? body(streams, Bf16(), rows) : body(streams, 0.0F, rows);
  };
  for (int first = share.first; first < share.last; first += kLanes) {
    const RowSpan rows = {first, std::min(kLanes, share.last - first)};
    gates.streams == kUsualStreams ? with(std::integral_constant<int, kUsualStreams>(), rows)
                                   : with(std::integral_constant<int, 0>(), rows);
  }
}

void ReadRows(const ReadStreamsArgs& args, const Share& share) {
  InBlocks(args.gates, DType::kF32, share,
           [&](auto n, auto /*operand*/, RowSpan rows)
               DEEPPIPE_INLINED { ReadRowsOf<decltype(n)::value>(args, rows); });
}

void WriteRows(const WriteStreamsArgs& args, const Share& share) {
  InBlocks(args.gates, args.branch.dtype, share,
           [&](auto n, auto operand, RowSpan rows) DEEPPIPE_INLINED {
             using T = decltype(operand);
             (args.gates.mixes() ? WriteRowsOf<decltype(n)::value, T, true>
                                 : WriteRowsOf<decltype(n)::value, T, false>)(args, rows);
           });
}

void WriteBackwardRows(const WriteStreamsBackwardArgs& args, const Share& share) {
  InBlocks(args.gates, args.kept.dtype, share,
           [&](auto n, auto operand, RowSpan rows) DEEPPIPE_INLINED {
             WriteBackwardRowsOf<decltype(n)::value, decltype(operand)>(args, rows);
           });
}

void ReadBackwardRows(const ReadStreamsBackwardArgs& args, const Share& share) {
  InBlocks(args.gates, args.kept.dtype, share,
           [&](auto n, auto operand, RowSpan rows) DEEPPIPE_INLINED {
             ReadBackwardRowsOf<decltype(n)::value, decltype(operand)>(args, rows);
           });
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(ReadRows);
HWY_EXPORT(WriteRows);
HWY_EXPORT(WriteBackwardRows);
HWY_EXPORT(ReadBackwardRows);

}  // namespace

void ReadStreams(const ReadStreamsArgs& args, ThreadPool& pool) {
  pool.Run(args.streams.rows, args.streams.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ReadRows)(args, share);
  });
}

void WriteStreams(const WriteStreamsArgs& args, ThreadPool& pool) {
  pool.Run(args.streams.rows, args.streams.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(WriteRows)(args, share);
  });
}

void WriteStreamsBackward(const WriteStreamsBackwardArgs& args, ThreadPool& pool) {
  pool.Run(args.kept.rows, args.kept.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(WriteBackwardRows)(args, share);
  });
}

void ReadStreamsBackward(const ReadStreamsBackwardArgs& args, ThreadPool& pool) {
  pool.Run(args.kept.rows, args.kept.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ReadBackwardRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
