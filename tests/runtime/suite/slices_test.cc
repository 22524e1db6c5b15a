// Runs attention on a window slice by slice, and compares that with the whole window's reference.
#include <algorithm>

#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

class SlicedWindow {
 public:
  SlicedWindow(Device& device, const AttentionBackwardArgs& whole, std::vector<RowSpan> documents,
               int rows)
      : device_(device), whole_(whole), documents_(std::move(documents)), rows_(rows) {}

  // Its tensors with a row for each query are views of the whole window's.
  AttentionBackwardArgs Slice(int first) const {
    BatchHeader header = kHeader;
    header.first_row = first;
    std::vector<RowSpan> queries;
    std::vector<RowSpan> keys;
    for (const auto [start, length] : documents_) {
      const int from = std::max(start, first);
      const int end = std::min(start + length, first + rows_);
      if (from >= end) continue;
      queries.push_back({from - first, end - from});
      keys.push_back({start, end - start});
      header.continues = end < start + length ? 1 : 0;
    }
    header.sequences = static_cast<int>(keys.size());
    AttentionBackwardArgs args = whole_;
    AttentionArgs& forward = args.forward;
    forward.batch = forward.dropout.batch = device_.Put(std::vector{header});
    forward.queries = device_.Put(queries);
    forward.keys = device_.Put(keys);
    forward.query_windows = Index(queries, rows_);
    forward.key_windows = Index(keys, forward.k.rows);
    forward.sliced = true;
    for (Tensor* tensor : {&forward.q, &forward.out, &forward.log_sum, &args.d_out, &args.dq,
                           &args.dk, &args.dv, &args.spare}) {
      *tensor = tensor->Rows(first, rows_);
    }
    return args;
  }

 private:
  const int32_t* Index(const std::vector<RowSpan>& spans, int rows) const {
    std::vector<int32_t> windows(WindowsIn(rows));
    IndexWindows(spans, rows, windows.data());
    return device_.Put(windows);
  }

  Device& device_;
  AttentionBackwardArgs whole_;
  std::vector<RowSpan> documents_;
  int rows_;
};

struct SlicedCase {
  AttentionCase window;
  int slice_rows = 0;
};

// Documents start and end inside slices and at their edges, and span from one slice to all.
const std::vector<SlicedCase>& SlicedCases() {
  static const std::vector<SlicedCase> cases = {
      {{.heads = 2, .width = 7, .queries = {3, 19, 2, 6, 8}, .padding = 2, .gap = 1}, 10},
      {{.heads = 2, .width = 64, .queries = {9, 13}, .dropout = 0.3}, 11},
      {{.heads = 4, .width = 16, .queries = {40, 7}, .padding = 1, .group = 2}, 16},
      {{.width = 64, .queries = {30, 170, 12}, .padding = 8, .gap = 8, .long_sequences = true},
       110},
      {{.heads = 2,
        .width = 128,
        .queries = {5, 70, 11},
        .padding = 4,
        .group = 2,
        .long_sequences = true},
       30},
      // On a GPU, these windows are long enough for two blocks to divide a tile's keys.
      {{.width = 64,
        .queries = {3, 25, 330, 150},
        .padding = 4,
        .biases = false,
        .long_sequences = true},
       256},
      {{.width = 128,
        .queries = {240, 40, 100, 130},
        .padding = 2,
        .biases = false,
        .long_sequences = true},
       256},
  };
  return cases;
}

TEST_P(OperationTest, SlicesOfAWindowAttendAsTheWholeWindowDoes) {
  for (auto [shape, rows] : SlicedCases()) {
    SCOPED_TRACE(fmt::format("{} heads of {} in slices of {}", shape.heads, shape.width, rows));
    shape.causal = true;
    AttentionArgs forward = MakeAttention(shape);
    const int window = forward.q.rows;
    forward.k = forward.k.Rows(0, window);
    forward.v = forward.v.Rows(0, window);
    const int width = forward.k.cols;
    const bool biased = shape.biases && shape.group == 1;
    const auto bias = [&] { return biased ? Floats(1, width) : Tensor(); };
    const AttentionBackwardArgs whole = {
        .forward = forward,
        .d_out = Operand(window, forward.q.cols),
        .dq = BlankOperand(window, forward.q.cols, shape.gap),
        .dk = BlankOperand(window, width, shape.gap),
        .dv = BlankOperand(window, width, shape.gap),
        .spare = BlankFloats(window, shape.heads),
        .dv_bias = bias(),
        .dk_sums = device().Blank(kF32, window - rows, width, shape.gap),
        .dv_sums = device().Blank(kF32, window - rows, width, shape.gap)};
    const AttentionResults expected = Expected(device(), whole);
    const Values dv_bias = device().Read(whole.dv_bias);
    const SlicedWindow slices(device(), whole, Pack(shape.queries), rows);
    for (int first = 0; first < window; first += rows)
      device()->Attention(slices.Slice(first).forward);
    for (int first = window - rows; first >= 0; first -= rows)
      device()->AttentionBackward(slices.Slice(first));
    Expect("out", forward.out, expected.out);
    Expect("log_sum", forward.log_sum, expected.log_sum);
    Expect("dq", whole.dq, expected.dq);
    Expect("dk", whole.dk, expected.dk);
    Expect("dv", whole.dv, expected.dv);
    ExpectBiasGradient("dv_bias", whole.dv_bias, dv_bias, whole.dv);
  }
}

TEST_P(OperationTest, JoinKeysGathersEarlierSlicesFromTheirSlotsAndKeepsItsOwn) {
  constexpr int kRows = 20;
  for (const int width : {5, 64}) {
    const Tensor second = Operand(kRows, width, 8);
    const Tensor kept = BlankOperand(kRows, width, 8);
    const Tensor first = Operand(kRows, width, 8);
    const auto address = [](const Tensor& tensor) {
      return reinterpret_cast<intptr_t>(tensor.data) + 512;
    };
    BatchHeader header = kHeader;
    header.first_row = 2 * kRows;
    const Tensor own = Operand(kRows, width, 3);
    const Tensor joined = Operand(4 * kRows, width);
    Values expected = device().Read(joined);
    int row = 0;
    for (const Tensor& slice : {first, second, own}) {
      const Values values = device().Read(slice);
      for (int i = 0; i < kRows; ++i, ++row) {
        for (int col = 0; col < width && row >= 3; ++col) expected(row, col) = values(i, col);
      }
    }
    device()->JoinKeys(
        {.batch = device().Put(std::vector{header}),
         .keys = device().Put<RowSpan>({{3, 50}}),
         .slice_rows = kRows,
         .own = own,
         .kept = kept,
         .slots = device().Put(std::vector{address(first), address(second), address(kept)}),
         .joined = joined});
    Expect("joined", joined, expected);
    Expect("kept", kept, device().Read(own));
  }
}

}  // namespace
}  // namespace deeppipe::suite
