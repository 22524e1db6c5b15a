// The shapes that operations are tested on, and a check of each against its reference.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "tests/runtime/operation_suite.h"
#include "tests/runtime/suite/device.h"
#include "tests/runtime/suite/reference.h"

namespace deeppipe::suite {

inline constexpr DType kF32 = DType::kF32;

struct LinearShape {
  int rows, in, out;
};
// The last three pass the sizes at which a kernel may cut each dimension into blocks.
inline constexpr LinearShape kLinearShapes[] = {{1, 1, 1},    {1, 24, 40},  {5, 7, 3},
                                                {13, 33, 17}, {32, 64, 64}, {261, 8, 19},
                                                {7, 523, 9},  {9, 10, 531}};

struct RowShape {
  int rows, hidden;
};
inline constexpr RowShape kRowShapes[] = {{1, 1}, {3, 7}, {11, 64}, {70, 37}, {2, 1100}};

struct AttentionCase {
  int heads = 1;
  int width = 1;
  std::vector<int> queries;
  std::vector<int> keys;  // Those of the queries, if empty.
  bool causal = false;
  double dropout = 0;
  int padding = 0;  // Rows after the last span.
  int gap = 0;      // Columns between rows.
  bool biases = true;
  int group = 1;  // With more, there are no biases.
  bool long_sequences = false;
};

inline std::vector<RowSpan> Pack(const std::vector<int>& lengths) {
  std::vector<RowSpan> spans;
  int first = 0;
  for (const int length : lengths) {
    spans.push_back({first, length});
    first += length;
  }
  return spans;
}

class OperationTest : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    std::unique_ptr<Backend> backend = MakeBackendUnderTest();
    if (!backend) GTEST_SKIP() << "this machine lacks the back end";
    device_ = std::make_unique<Device>(std::move(backend), Extents{.precision = GetParam(),
                                                                   .rows = 320,
                                                                   .hidden = 1100,
                                                                   .widest = 3300,
                                                                   .heads = 4,
                                                                   .logits = 5003,
                                                                   .long_grouped_heads = true,
                                                                   .window_slices = 2});
  }

  Device& device() { return *device_; }
  Tensor Operand(int rows, int cols, int gap = 0) {
    return device().Random(GetParam(), rows, cols, 1, gap);
  }
  Tensor Floats(int rows, int cols) { return device().Random(kF32, rows, cols); }
  Tensor BlankOperand(int rows, int cols, int gap = 0) {
    return device().Blank(GetParam(), rows, cols, gap);
  }
  Tensor BlankFloats(int rows, int cols) { return device().Blank(kF32, rows, cols); }

  Tensor Positive(int rows, int cols) {
    const Tensor tensor = Floats(rows, cols);
    Values values = device().Read(tensor);
    for (Real& element : values.elements) element = element.magnitude;
    device().Write(tensor, values);
    return tensor;
  }

  void Expect(const char* name, const Tensor& actual, const Values& expected) {
    EXPECT_EQ(device().Mismatch(actual, expected), "") << name;
  }

  void ExpectBiasGradient(const char* name, const Tensor& actual, const Values& before,
                          const Tensor& rows) {
    Expect(name, actual, WithRowsAdded(before, device().Read(rows), rows.dtype));
  }

  // Runs `body` on each shape, with the shape in any failure's message.
  static void ForLinearShapes(FunctionRef<void(int, int, int)> body) {
    for (const auto [rows, in, out] : kLinearShapes) {
      SCOPED_TRACE(fmt::format("{} rows, {} in, {} out", rows, in, out));
      body(rows, in, out);
    }
  }

  static void ForRowShapes(FunctionRef<void(int, int)> body) {
    for (const auto [rows, hidden] : kRowShapes) {
      SCOPED_TRACE(fmt::format("{} rows of {}", rows, hidden));
      body(rows, hidden);
    }
  }

  void Check(const LinearArgs& args) {
    const Values sums = ExpectedSums(device(), args);
    device()->Linear(args);
    Expect("pre_activation", args.pre_activation, sums);
    const Values input = args.pre_activation ? device().Read(args.pre_activation) : sums;
    Expect("y", args.y, Activated(input, args.activation));
  }

  void Check(const LinearBackwardInputArgs& args) {
    const Values dx = Expected(device(), args);
    const Values d_bias = device().Read(args.d_bias);
    device()->LinearBackwardInput(args);
    Expect("dx", args.dx, dx);
    ExpectBiasGradient("d_bias", args.d_bias, d_bias, args.dx);
  }

  void Check(const LinearBackwardWeightArgs& args) {
    const Values d_weight = Expected(device(), args);
    device()->LinearBackwardWeight(args);
    Expect("d_weight", args.d_weight, d_weight);
  }

  const int32_t* WindowsOf(const std::vector<int>& lengths, int rows) {
    std::vector<int32_t> windows(WindowsIn(rows));
    IndexWindows(Pack(lengths), rows, windows.data());
    return device().Put(windows);
  }

  AttentionArgs MakeAttention(const AttentionCase& shape) {
    const std::vector<int>& keys = shape.keys.empty() ? shape.queries : shape.keys;
    const int query_rows = std::reduce(shape.queries.begin(), shape.queries.end(), shape.padding);
    const int key_rows =
        std::reduce(keys.begin(), keys.end(), (shape.long_sequences ? 1 : 2) * shape.padding);
    const int hidden = shape.heads * shape.width;
    BatchHeader header = kHeader;
    header.sequences = static_cast<int>(keys.size());
    return {.batch = device().Put(std::vector{header}),
            .queries = device().Put(Pack(shape.queries)),
            .keys = device().Put(Pack(keys)),
            .query_windows = WindowsOf(shape.queries, query_rows),
            .key_windows = WindowsOf(keys, key_rows),
            .heads = shape.heads,
            .causal = shape.causal,
            .long_sequences = shape.long_sequences,
            .dropout = device().MakeDropout(shape.dropout),
            .q = Operand(query_rows, hidden, shape.gap),
            .k = Operand(key_rows, hidden / shape.group, 2 * shape.gap),
            .v = Operand(key_rows, hidden / shape.group, 2 * shape.gap),
            .out = BlankOperand(query_rows, hidden),
            .log_sum = BlankFloats(query_rows, shape.heads)};
  }

  void Check(const AttentionBackwardArgs& args) {
    const AttentionResults expected = Expected(device(), args);
    device()->Attention(args.forward);
    Expect("out", args.forward.out, expected.out);
    Expect("log_sum", args.forward.log_sum, expected.log_sum);
    if (!args.d_out) return;
    const Values dq_bias = device().Read(args.dq_bias);
    const Values dk_bias = device().Read(args.dk_bias);
    const Values dv_bias = device().Read(args.dv_bias);
    device()->AttentionBackward(args);
    Expect("dq", args.dq, expected.dq);
    Expect("dk", args.dk, expected.dk);
    Expect("dv", args.dv, expected.dv);
    ExpectBiasGradient("dq_bias", args.dq_bias, dq_bias, args.dq);
    ExpectBiasGradient("dk_bias", args.dk_bias, dk_bias, args.dk);
    ExpectBiasGradient("dv_bias", args.dv_bias, dv_bias, args.dv);
  }

  void CheckAttention(const AttentionCase& shape) {
    SCOPED_TRACE(fmt::format("{} heads of {}, causal {}", shape.heads, shape.width, shape.causal));
    const AttentionArgs forward = MakeAttention(shape);
    const int hidden = forward.q.cols;
    const auto bias = [&] {
      return shape.biases && shape.group == 1 ? Floats(1, hidden) : Tensor();
    };
    Check({.forward = forward,
           .d_out = Operand(forward.q.rows, hidden),
           .dq = BlankOperand(forward.q.rows, hidden, shape.gap),
           .dk = BlankOperand(forward.k.rows, forward.k.cols, 2 * shape.gap),
           .dv = BlankOperand(forward.k.rows, forward.k.cols, 2 * shape.gap),
           .spare = BlankFloats(forward.q.rows, shape.heads),
           .dq_bias = bias(),
           .dk_bias = bias(),
           .dv_bias = bias()});
  }

  AddNormArgs MakeLayerNorm(int rows, int hidden) {
    return {.residual = Floats(rows, hidden),
            .gain = Floats(1, hidden),
            .bias = Floats(1, hidden),
            .normalized = BlankOperand(rows, hidden),
            .inverse_deviation = BlankFloats(rows, 1)};
  }

  void Check(const AddNormArgs& args) {
    const AddNormResults expected = Expected(device(), args);
    device()->AddNorm(args);
    Expect("sum", args.sum, expected.sum);
    Expect("out", args.out, expected.out);
    Expect("operand", args.operand, expected.out);
    Expect("normalized", args.normalized, expected.normalized);
    Expect("inverse_deviation", args.inverse_deviation, expected.inverse_deviation);
  }

  AddNormBackwardArgs MakeLayerNormBackward(int rows, int hidden) {
    return {.d_out = Floats(rows, hidden),
            .gain = Floats(1, hidden),
            .normalized = Operand(rows, hidden),
            .inverse_deviation = Positive(rows, 1),
            .d_gain = Floats(1, hidden),
            .d_bias = Floats(1, hidden)};
  }

  void Check(const AddNormBackwardArgs& args) {
    const AddNormGradients expected = Expected(device(), args);
    const Values d_branch_bias = device().Read(args.d_branch_bias);
    device()->AddNormBackward(args);
    Expect("d_residual", args.d_residual, expected.d_residual);
    Expect("d_branch", args.d_branch, expected.d_branch);
    Expect("d_gate", args.d_gate, expected.d_gate);
    Expect("d_gain", args.d_gain, expected.d_gain);
    Expect("d_bias", args.d_bias, expected.d_bias);
    ExpectBiasGradient("d_branch_bias", args.d_branch_bias, d_branch_bias, args.d_branch);
  }

  // Four rows of logits, in slices of the given widths.
  SlicedLogits MakeLogits(const std::vector<int>& widths, double deviation) {
    const int vocabulary = std::reduce(widths.begin(), widths.end());
    SlicedLogits logits = {.targets = {0, kNoToken, vocabulary - 1, vocabulary / 2}};
    for (const int width : widths) {
      logits.slices.push_back(device().Random(kF32, 4, width, deviation));
    }
    return logits;
  }

  // Returns the losses, and then each slice's gradient if `gradients` is set.
  std::vector<Tensor> CrossEntropyOf(const SlicedLogits& logits, bool gradients) {
    CrossEntropyArgs args = {.batch = device().Put(std::vector{kHeader}),
                             .targets = device().Put(logits.targets),
                             .smoothing = logits.smoothing,
                             .sums = BlankFloats(4, kLogitSumsWidth),
                             .losses = BlankFloats(4, 2)};
    std::vector<ExponentiateArgs> slices;
    for (const Tensor& slice : logits.slices) {
      const Tensor room = GetParam() == kF32 ? slice : BlankOperand(4, slice.cols);
      slices.push_back({args.targets, args.vocabulary, slice, args.sums,
                        gradients ? room : Tensor(), gradients ? BlankFloats(4, 1) : Tensor()});
      device()->Exponentiate(slices.back());
      args.vocabulary += slice.cols;
    }
    device()->CrossEntropy(args);
    std::vector<Tensor> results = {std::exchange(args.losses, {})};
    if (!gradients) return results;
    for (const ExponentiateArgs& slice : slices) {
      results.push_back(args.d_logits = slice.exponentials);
      args.shifts = slice.shifts;
      args.first_token = slice.first_token;
      device()->CrossEntropy(args);
    }
    return results;
  }

  void Check(const SlicedLogits& logits, bool gradients) {
    const std::vector<Values> expected = Expected(device(), logits, GetParam());
    const std::vector<Tensor> results = CrossEntropyOf(logits, gradients);
    for (size_t i = 0; i < results.size(); ++i) {
      Expect(i == 0 ? "losses" : "d_logits", results[i], expected[i]);
    }
  }

  void CheckAdamW(const AdamScalars& scalars) {
    constexpr int kSize = 2500;
    const std::vector<Segment> segments = {
        {0, 1, 1}, {64, 64, 0.5F, /*decays=*/false}, {192, 2301, 0.25F}};
    const Tensor weights = Floats(1, kSize);
    const Tensor gradients = Floats(1, kSize);
    const Tensor first_moments = Floats(1, kSize);
    const Tensor second_moments = Positive(1, kSize);
    const Tensor rounded = GetParam() == kF32 ? Tensor() : BlankOperand(1, kSize);
    if (rounded) device()->Convert(rounded, weights);
    const AdamWArgs args = {.segments = device().Put(segments),
                            .count = static_cast<int>(segments.size()),
                            .scalars = device().Put(std::vector{scalars}),
                            .beta1 = 0.9F,
                            .beta2 = 0.98F,
                            .epsilon = 1e-3F,
                            .weight_decay = 0.1F,
                            .weights = weights.Row<float>(),
                            .gradients = gradients.Row<float>(),
                            .first_moments = first_moments.Row<float>(),
                            .second_moments = second_moments.Row<float>(),
                            .bf16_weights = rounded.data};
    const AdamState expected =
        Expected(device(), args,
                 {device().Read(weights), device().Read(gradients), device().Read(first_moments),
                  device().Read(second_moments)});
    device()->AdamW(args);
    Expect("weights", weights, expected.weights);
    Expect("gradients", gradients, expected.gradients);
    Expect("first moments", first_moments, expected.first_moments);
    Expect("second moments", second_moments, expected.second_moments);
    Expect("rounded weights", rounded, expected.weights);
  }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace deeppipe::suite
