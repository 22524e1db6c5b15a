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

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
