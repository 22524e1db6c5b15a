// One head of one sequence.
#if defined(DEEPPIPE_CPU_ATTENTION_HEAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#undef DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_HEAD_INL_H
#endif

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
        key_index(index / args.group()),
        width(args.head_width()),
        scale(1 / std::sqrt(static_cast<float>(width))) {}

  // The head's part of a tensor that is shaped as the queries, or as the keys.
  Tensor Of(const Tensor& tensor, RowSpan rows) const {
    return tensor.Rows(rows.first, rows.length).Cols(index * width, width);
  }
  Tensor KeysOf(const Tensor& tensor) const {
    return tensor.Rows(keys.first, keys.length).Cols(key_index * width, width);
  }

  RowSpan queries;
  RowSpan keys;
  int index;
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
