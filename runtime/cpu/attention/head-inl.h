// One head of one sequence.
#if defined(DEEPPIPE_CPU_ATTENTION_HEAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#undef DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>

#include "runtime/cpu/simd-inl.h"
#include "runtime/operations.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

struct Head {
  Head(const AttentionArgs& args, int item)
      : queries(args.queries[item / args.heads]),
        keys(args.keys[item / args.heads]),
        index(item % args.heads),
        group(args.group()),
        key_index(index / group),
        width(args.head_width()),
        scale(1 / std::sqrt(static_cast<float>(width))) {}

  // Moves on to the sequence's next head.
  void Next() {
    if (++index == (key_index + 1) * group) ++key_index;
  }

  // The part that `heads` heads from this one on have of a tensor that is shaped as the queries, or
  // as the keys.
  Tensor Of(const Tensor& tensor, RowSpan rows, int heads = 1) const {
    return tensor.Rows(rows.first, rows.length).Cols(index * width, heads * width);
  }
  Tensor KeysOf(const Tensor& tensor, int heads = 1) const {
    return tensor.Rows(keys.first, keys.length).Cols(key_index * width, heads * width);
  }

  RowSpan queries;
  RowSpan keys;
  int index;
  int group;
  int key_index;
  int width;
  float scale;
};

// What the blocks of a head, and of the others in its group, share in the backward pass.
struct BackwardKeys {
  Tensor k_rows;
  Tensor k_columns;
  Tensor v_rows;
  Tensor dk;
  Tensor dv;
};

// to = from + earlier, where `earlier` is optional.
template <typename T>
HWY_INLINE void WriteSums(const Tensor& from, const Tensor& earlier, const Tensor& to) {
  for (int row = 0; row < from.rows; ++row) {
    const auto* own = from.Row<float>(row);
    const auto* other = earlier.Rows(row, 1).Row<float>();
    T* sum = to.Row<T>(row);
    ForEachVector(from.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector term = Read(own + i, count);
      Write(other != nullptr ? term + Read(other + i, count) : term, sum + i, count);
    });
  }
}

// In a slice, takes the gradients of a head's keys and values from `keys` to where they belong.
template <typename T>
HWY_NOINLINE void PassOnKeyGradients(const AttentionBackwardArgs& args, const Head& head,
                                     const BackwardKeys& keys) {
  const BatchHeader& batch = *args.forward.batch;
  const bool continues =
      batch.continues != 0 && head.queries.first == args.forward.queries[batch.sequences - 1].first;
  const int own = head.queries.length;
  const int earlier = head.keys.length - own;
  const auto pass_on = [&](const Tensor& found, const Tensor& all_sums, const Tensor& to) HWY_ATTR {
    const Tensor sums = head.KeysOf(all_sums, found.cols / head.width);
    const Tensor start = continues ? sums : Tensor{};
    WriteSums<float>(found.Rows(0, earlier), start, sums);
    WriteSums<T>(found.Rows(earlier, own), start.Rows(earlier, own),
                 to.Rows(head.queries.first, own).Cols(head.key_index * head.width, found.cols));
  };
  pass_on(keys.dk, args.dk_sums, args.dk);
  pass_on(keys.dv, args.dv_sums, args.dv);
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
