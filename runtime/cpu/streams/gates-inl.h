// The gates of several streams, and their backward pass. Each lane of a vector is another row.
#if defined(DEEPPIPE_CPU_STREAMS_GATES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_STREAMS_GATES_INL_H
#undef DEEPPIPE_CPU_STREAMS_GATES_INL_H
#else
#define DEEPPIPE_CPU_STREAMS_GATES_INL_H
#endif

#include "runtime/cpu/simd-inl.h"
#include "runtime/operations.h"
#include "runtime/streams.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

inline constexpr int kMaxGates = kMaxStreams * (kMaxStreams + 2);

// Up to kLanes rows of a narrow tensor, with a vector for each column.
struct Columns {
  alignas(sizeof(Vector)) float at[kMaxGates + 3][kLanes];

  HWY_INLINE void Load(const Tensor& from, RowSpan rows, int cols) {
    for (int col = 0; col < cols && rows.length < kLanes; ++col) Set(col, Zeros());
    for (int row = 0; row < rows.length; ++row) {
      const float* values = from.Row<float>(rows.first + row);
      for (int col = 0; col < cols; ++col) at[col][row] = values[col];
    }
  }
  HWY_INLINE void Store(const Tensor& to, RowSpan rows, int cols) const {
    for (int row = 0; row < rows.length; ++row) {
      float* values = to.Row<float>(rows.first + row);
      for (int col = 0; col < cols; ++col) values[col] = at[col][row];
    }
  }
  HWY_INLINE Vector operator[](int col) const { return Read(at[col]); }
  HWY_INLINE void Set(int col, Vector value) { Write(value, at[col]); }
};

// kN is the number of streams, or 0 if only the gates say.
template <int kN>
class Gates {
 public:
  HWY_INLINE Gates(const StreamGates& gates, RowSpan rows)
      : gates_(gates), inverse_rms_(Read(gates.inverse_rms.Row<float>(rows.first), rows.length)) {
    logits_.Load(gates.logits, rows, gates.count());
  }

  HWY_INLINE void Compute(Columns& values) {
    for (int i = 0; i < n(); ++i) values.Set(i, Sigmoid(Argument(i)) + Splat(kGateFloor));
    for (int i = n(); i < 2 * n() && gates_.parts > 1; ++i)
      values.Set(i, Splat(2) * Sigmoid(Argument(i)));
    if (!gates_.mixes()) return;
    Balance();
    for (int k = 0; k < n() * n(); ++k) values.Set(2 * n() + k, mix_[k]);
  }

  // Turns the gates' gradients into the terms that ReadStreamsBackwardArgs describes. Returns the
  // gradient of the inverse RMS.
  HWY_INLINE Vector Backward(Columns& d, Columns& d_logits) {
    for (int k = 0; k < std::min(gates_.parts, 2) * n(); ++k) {
      const Vector gate = Sigmoid(Argument(k));
      d.Set(k, d[k] * Splat(k < n() ? 1 : 2) * gate * (Splat(1) - gate));
    }
    if (gates_.mixes()) BalanceBackward(d);
    Vector d_inverse = Zeros();
    for (int part = 0; part < gates_.parts; ++part) {
      const Vector scale = Splat(gates_.scales.Row<float>()[part]);
      Vector dot = Zeros();
      for (int k = part * n(); k < (part < 2 ? (part + 1) * n() : gates_.count()); ++k) {
        dot = hn::MulAdd(d[k], logits_[k], dot);
        d_logits.Set(k, d[k] * scale * inverse_rms_);
      }
      d.Set(gates_.count() + part, dot * inverse_rms_);
      d_inverse = hn::MulAdd(dot, scale, d_inverse);
    }
    return d_inverse;
  }

 private:
  static constexpr int kMost = kN > 0 ? kN : kMaxStreams;
  // Step 0 is the softmax. After it, odd steps divide the columns and even ones the rows.
  static constexpr int kSteps = 2 * kSinkhornRounds;

  HWY_INLINE int n() const { return kN > 0 ? kN : gates_.streams; }
  template <typename Body>
  HWY_INLINE void ForStreams(const Body& body) const {
    const int count = n();
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) body(i);
  }

  static HWY_INLINE Vector Sigmoid(Vector x) {
    return Splat(1) / (Splat(1) + Exp2(hn::Min(x * Splat(-kLog2E), Splat(126))));
  }
  HWY_INLINE Vector Argument(int gate) const {
    const float scale = gates_.scales.Row<float>()[std::min(gate / n(), 2)];
    return hn::MulAdd(Splat(scale) * inverse_rms_, logits_[gate],
                      Splat(gates_.biases.Row<float>()[gate]));
  }

  template <bool kColumns>
  HWY_INLINE int Place(int line, int i) const {
    return kColumns ? i * n() + line : line * n() + i;
  }

  template <bool kColumns>
  HWY_INLINE void Divide(int step) {
    ForStreams([&](int line) DEEPPIPE_INLINED {
      Vector sum = Zeros();
      ForStreams([&](int i) DEEPPIPE_INLINED { sum += mix_[Place<kColumns>(line, i)]; });
      sums_[step][line] = sum;
      const Vector inverse = Splat(1) / sum;
      ForStreams([&](int i) DEEPPIPE_INLINED { mix_[Place<kColumns>(line, i)] *= inverse; });
    });
  }

  // It also undoes the step, which spares keeping the mix after each.
  template <bool kColumns>
  HWY_INLINE void DivideBackward(int step, Vector* d_mix) {
    ForStreams([&](int line) DEEPPIPE_INLINED {
      Vector dot = Zeros();
      ForStreams([&](int i) DEEPPIPE_INLINED {
        dot = hn::MulAdd(d_mix[Place<kColumns>(line, i)], mix_[Place<kColumns>(line, i)], dot);
      });
      const Vector inverse = Splat(1) / sums_[step][line];
      ForStreams([&](int i) DEEPPIPE_INLINED {
        const int place = Place<kColumns>(line, i);
        d_mix[place] = (d_mix[place] - dot) * inverse;
        mix_[place] *= sums_[step][line];
      });
    });
  }

  HWY_INLINE void Balance() {
    for (int j = 0; j < n(); ++j) {
      Vector* row = mix_ + j * int64_t{n()};
      ForStreams([&](int i) DEEPPIPE_INLINED { row[i] = Argument(gates_.Mix(j, i)); });
      Vector largest = row[0];
      ForStreams([&](int i) DEEPPIPE_INLINED { largest = hn::Max(largest, row[i]); });
      ForStreams([&](int i)
                     DEEPPIPE_INLINED { row[i] = Exp2((row[i] - largest) * Splat(kLog2E)); });
    }
    Divide<false>(0);
    for (int k = 0; k < n() * n(); ++k) mix_[k] = (softmax_[k] = mix_[k]) + Splat(kGateFloor);
    for (int step = 1; step < kSteps; step += 2) {
      Divide<true>(step);
      if (step + 1 < kSteps) Divide<false>(step + 1);
    }
  }

  HWY_INLINE void BalanceBackward(Columns& d) {
    Balance();
    Vector d_mix[kMost * kMost];
    for (int k = 0; k < n() * n(); ++k) d_mix[k] = d[2 * n() + k];
    for (int step = kSteps - 1; step > 0; step -= 2) {
      DivideBackward<true>(step, d_mix);
      if (step > 1) DivideBackward<false>(step - 1, d_mix);
    }
    for (int first = 0; first < n() * n(); first += n()) {
      Vector dot = Zeros();
      for (int k = first; k < first + n(); ++k) dot = hn::MulAdd(d_mix[k], softmax_[k], dot);
      for (int k = first; k < first + n(); ++k) d.Set(2 * n() + k, softmax_[k] * (d_mix[k] - dot));
    }
  }

  const StreamGates& gates_;
  Vector inverse_rms_;
  Columns logits_;
  Vector softmax_[kMost * kMost];
  Vector mix_[kMost * kMost];
  Vector sums_[kSteps][kMost];
};

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
