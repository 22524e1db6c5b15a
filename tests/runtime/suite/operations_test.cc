// Compares the operations of the back end under test with their references, in both precisions.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "runtime/bf16.h"
#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

TEST_P(OperationTest, LinearAddsItsBiasAndActivates) {
  for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kGelu}) {
    ForLinearShapes([&](int rows, int in, int out) {
      const bool gelu = activation == Activation::kGelu;
      Check(LinearArgs{.x = Operand(rows, in),
                       .weight = Operand(out, in),
                       .bias = Operand(1, out),
                       .activation = activation,
                       .y = BlankOperand(rows, out),
                       .pre_activation = gelu ? BlankOperand(rows, out) : Tensor()});
    });
  }
}

TEST_P(OperationTest, LinearWithoutBiasWritesEitherPrecision) {
  ForLinearShapes([&](int rows, int in, int out) {
    for (const Tensor& y : {BlankFloats(rows, out), BlankOperand(rows, out)}) {
      Check(LinearArgs{.x = Operand(rows, in), .weight = Operand(out, in), .y = y});
    }
  });
}

TEST_P(OperationTest, InputGradientPassesThroughTheActivation) {
  for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kGelu}) {
    ForLinearShapes([&](int rows, int in, int out) {
      const Tensor kept = activation == Activation::kNone ? Tensor() : Operand(rows, in);
      if (activation == Activation::kRelu) {
        device().Write(kept, Activated(device().Read(kept), activation));
      }
      Check(LinearBackwardInputArgs{.dy = Operand(rows, out),
                                    .weight = Operand(out, in),
                                    .activation = activation,
                                    .kept = kept,
                                    .dx = BlankOperand(rows, in),
                                    .d_bias = kept && rows != 5 ? Floats(1, in) : Tensor()});
    });
  }
}

TEST_P(OperationTest, InputGradientOverwritesOrAddsToFloats) {
  for (const bool accumulate : {false, true}) {
    ForLinearShapes([&](int rows, int in, int out) {
      Check(LinearBackwardInputArgs{.dy = Operand(rows, out),
                                    .weight = Operand(out, in),
                                    .dx = accumulate ? Floats(rows, in) : BlankFloats(rows, in),
                                    .accumulate = accumulate});
    });
  }
}

TEST_P(OperationTest, WeightGradientsAccumulate) {
  ForLinearShapes([&](int rows, int in, int out) {
    Check(LinearBackwardWeightArgs{
        .x = Operand(rows, in), .dy = Operand(rows, out), .d_weight = Floats(out, in)});
  });
}

TEST_P(OperationTest, SelfAttentionKeepsRaggedSequencesApart) {
  for (const bool causal : {false, true}) {
    CheckAttention({.heads = 2,
                    .width = 32,
                    .queries = {1, 15, 17, 8, 35},
                    .causal = causal,
                    .padding = 3,
                    .gap = 128});
  }
}

TEST_P(OperationTest, CrossAttentionTakesOtherLengthsOfKeys) {
  CheckAttention({.heads = 2,
                  .width = 64,
                  .queries = {3, 20, 1, 9},
                  .keys = {18, 2, 7, 1},
                  .padding = 2,
                  .gap = 64});
}

TEST_P(OperationTest, AttentionTakesAnyHeadWidth) {
  for (const int width : {1, 3, 8, 20, 48, 129, kMaxHeadWidth}) {
    CheckAttention({.heads = 3, .width = width, .queries = {2, 7}, .causal = true, .gap = 1});
  }
}

TEST_P(OperationTest, AttentionTakesAnyNumberOfHeadsWithOrWithoutBiases) {
  for (const int heads : {4, 6, 8}) {
    CheckAttention({.heads = heads,
                    .width = heads == 4 ? 64 : 10,
                    .queries = {9, 3, 18},
                    .keys = {20, 1, 4},
                    .padding = 1,
                    .biases = heads != 6});
  }
}

TEST_P(OperationTest, AttentionTakesLongSequences) {
  CheckAttention({.width = 16, .queries = {150}, .causal = true});
  CheckAttention({.width = 32, .queries = {37}, .keys = {301}});
}

TEST_P(OperationTest, AttentionDropsWeightsByTheSharedMask) {
  CheckAttention({.heads = 2, .width = 32, .queries = {5, 19}, .causal = true, .dropout = 0.3});
  CheckAttention({.heads = 3, .width = 5, .queries = {2, 4}, .keys = {140, 9}, .dropout = 0.5});
}

TEST_P(OperationTest, CausalAttentionSeesTheKeysBeforeItsQueries) {
  CheckAttention(
      {.heads = 2, .width = 8, .queries = {1, 18, 3}, .keys = {9, 40, 3}, .causal = true});
}

TEST_P(OperationTest, AttentionReadsACacheWhoseSpansOverlapAndLeaveGaps) {
  AttentionArgs args = MakeAttention({.heads = 2,
                                      .width = 32,
                                      .queries = {1, 1, 2},
                                      .keys = {20, 20, 20},
                                      .causal = true,
                                      .padding = 1});
  args.keys = device().Put(std::vector<RowSpan>{{30, 25}, {2, 6}, {28, 9}});
  Check({.forward = args});
}

TEST_P(OperationTest, AttentionTakesLoneQueriesInAnyHeads) {
  for (const auto [heads, width, group] : {std::array{5, 32, 1}, {6, 10, 3}, {2, 7, 1}}) {
    CheckAttention({.heads = heads,
                    .width = width,
                    .queries = {1, 1, 4, 1},
                    .keys = {17, 1, 9, 70},
                    .causal = true,
                    .group = group});
  }
}

TEST_P(OperationTest, AttentionSurvivesScoresThatOverflowAnExponential) {
  AttentionArgs args = MakeAttention({.width = 16, .queries = {20}});
  args.q = device().Random(GetParam(), 20, 16, 100);
  Check({.forward = args});
}

TEST_P(OperationTest, EmbeddingAndItsGradientSkipPaddingAndAddRepeatedTokens) {
  const int32_t* tokens = device().Put<int32_t>({4, 0, 4, 8, 4, 0, kNoToken, kNoToken});
  for (const int hidden : {1, 37, 64, 300}) {
    const Dropout dropout = device().MakeDropout(hidden == 64 ? 0 : 0.25);
    const EmbedArgs forward = {.tokens = tokens,
                               .positions = device().Put<int32_t>({0, 1, 2, 3, 0, 1, 0, 0}),
                               .table = Operand(9, hidden),
                               .position_table = hidden == 37 ? Tensor() : Floats(4, hidden),
                               .scale = 3,
                               .dropout = dropout,
                               .out = BlankFloats(8, hidden)};
    const EmbedBackwardArgs backward = {
        .tokens = tokens,
        .rows_by_token = device().Put<int32_t>({1, 5, 0, 2, 4, 3, 6, 7}),
        .scale = 3,
        .dropout = dropout,
        .d_out = Floats(8, hidden),
        .d_table = Floats(9, hidden)};
    const Values out = Expected(device(), forward);
    const Values d_table = Expected(device(), backward);
    device()->Embed(forward);
    device()->EmbedBackward(backward);
    Expect("out", forward.out, out);
    Expect("d_table", backward.d_table, d_table);
  }
}

TEST_P(OperationTest, CrossEntropySmoothsAndSkipsRowsWithoutATargetInAnySlices) {
  for (const std::vector<int>& widths :
       {std::vector{1}, {5}, {64}, {5003}, {1, 1}, {128, 128, 37}, {2100, 7, 2100}}) {
    SCOPED_TRACE(testing::PrintToString(widths));
    SlicedLogits logits = MakeLogits(widths, 3);
    logits.smoothing = 0.1F;
    Check(logits, true);
  }
}

TEST_P(OperationTest, CrossEntropyIgnoresASlicesPaddingAndClearsItsGradient) {
  constexpr int kTokens = 37;
  const SlicedLogits logits = {.targets = {0, kNoToken, kTokens - 1, 5},
                               .smoothing = 0.1F,
                               .slices = {device().Random(kF32, 4, kTokens, 3, /*gap=*/3)}};
  const std::vector<Values> expected = Expected(device(), logits, GetParam());
  const CrossEntropyArgs args = {.batch = device().Put(std::vector{kHeader}),
                                 .targets = device().Put(logits.targets),
                                 .smoothing = logits.smoothing,
                                 .vocabulary = kTokens,
                                 .sums = BlankFloats(4, kLogitSumsWidth),
                                 .losses = BlankFloats(4, 2),
                                 .d_logits = BlankOperand(4, 40),
                                 .shifts = BlankFloats(4, 1)};
  device()->Exponentiate(
      {args.targets, 0, logits.slices[0], args.sums, args.d_logits.Cols(0, kTokens), args.shifts});
  device()->CrossEntropy(args);
  Values padded(4, 40);
  for (int i = 0; i < 4 * kTokens; ++i) padded(i / kTokens, i % kTokens) = expected[1].elements[i];
  Expect("losses", args.losses, expected[0]);
  Expect("d_logits", args.d_logits, padded);
}

TEST_P(OperationTest, CrossEntropyScoresHugeLogitsWithoutAGradient) {
  Check(MakeLogits({77}, 200), false);
  Check(MakeLogits({3, 77, 2}, 200), false);
}

TEST_P(OperationTest, CrossEntropyLetsANanThroughFromAnySlice) {
  for (const int slice : {0, 1}) {
    const SlicedLogits logits = MakeLogits({77, 77}, 1);
    Values values = device().Read(logits.slices[slice]);
    values(0, 40) = std::numeric_limits<double>::quiet_NaN();
    device().Write(logits.slices[slice], values);
    EXPECT_TRUE(std::isnan(device().Read(CrossEntropyOf(logits, false)[0])(0, 0).value));
  }
}

TEST_P(OperationTest, SumOfSquaresDependsOnItsSegmentAlone) {
  const std::vector<Segment> segments = {
      {0, 1, 1}, {61, 101, 1}, {192, kMaxSegmentSize, 1}, {256 + kMaxSegmentSize, 101, 1}};
  const Tensor tensor = Floats(1, 400 + kMaxSegmentSize);
  auto* flat = tensor.Row<float>();
  device()->Copy(flat + segments[3].first, flat + segments[1].first, 101 * sizeof(float));
  const Values values = device().Read(tensor);
  double* sums = device().Put(std::vector<double>(4, -1));
  device()->SumSquares(
      {.segments = device().Put(segments), .count = 4, .values = flat, .sums = sums});
  const std::vector<double> actual = device().Get(sums, 4);
  for (int i = 0; i < 4; ++i) {
    double expected = 0;
    for (int j = 0; j < segments[i].size; ++j) {
      expected += std::pow(values.elements[segments[i].first + j].value, 2);
    }
    EXPECT_NEAR(actual[i], expected, expected * 0x1p-20);
  }
  EXPECT_EQ(actual[1], actual[3]);
}

TEST_P(OperationTest, TopTokensFollowTheFirstInFallingOrder) {
  for (const auto& [vocabulary, count] : {std::pair{5, 5}, {37, 1}, {37, 2}, {5003, 6}}) {
    const Tensor logits = device().Random(kF32, 3, vocabulary, 1, /*gap=*/count % 4);
    Values values = device().Read(logits);
    values(1, 1) = values(1, 4) = values(2, 2) = 9;
    device().Write(logits, values);
    const Tensor log_probs = BlankFloats(3, count);
    const Tensor log_sum = BlankFloats(3, 1);
    const Tensor tokens = device().Blank(DType::kI32, 3, count);
    device()->TopTokens({.logits = logits,
                         .first_token = 2,
                         .tokens = tokens,
                         .log_probs = log_probs,
                         .log_sum = log_sum});
    Values sums(3, 1);
    Values expected(3, count);
    for (int row = 0; row < 3; ++row) {
      std::vector<int32_t> order(vocabulary);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](int32_t token) {
        return std::pair(token != 2, -values(row, token).value);
      });
      order.resize(count);
      EXPECT_EQ(device().Get(tokens.Row<int32_t>(row), count), order);
      double sum = 0;
      for (int token = 0; token < vocabulary; ++token) sum += std::exp(values(row, token).value);
      for (int i = 0; i < count; ++i) expected(row, i) = values(row, order[i]) - std::log(sum);
      sums(row, 0) = std::log(sum);
    }
    Expect("log_probs", log_probs, expected);
    Expect("log_sum", log_sum, sums);
  }
}

TEST_P(OperationTest, CopyRowsMovesOnlyTheRowsNamed) {
  const std::vector<RowMove> moves = {{0, 9, 3}, {4, 0, 1}, {2, 2, 0}, {1, 3, 2}};
  for (const int cols : {1, 13, 1100}) {
    const Tensor from = Operand(5, cols, 3);
    const Tensor to = Operand(12, cols);
    const Values source = device().Read(from);
    Values expected = device().Read(to);
    for (const RowMove& move : moves) {
      for (int i = 0; i < move.rows * cols; ++i) {
        expected.elements[move.to * cols + i] = source.elements[move.from * cols + i];
      }
    }
    device()->CopyRows({.moves = device().Put(moves), .count = 4, .from = from, .to = to});
    Expect("to", to, expected);
  }
}

TEST_P(OperationTest, AdamWUpdatesItsSegmentsAndClearsTheirGradients) {
  CheckAdamW({.lr = 0.1F, .gradient_scale = 0.5F, .correction1 = 3.7F, .correction2 = 17});
}

TEST_P(OperationTest, ASkippedAdamWStepOnlyClearsGradients) {
  CheckAdamW({.lr = 0.1F, .gradient_scale = 1, .correction1 = 1, .correction2 = 1, .skip = 1});
}

TEST_P(OperationTest, AdamWWritesAnExactSegmentInFp32AmongRoundedOnes) {
  const Tensor weights = Floats(1, 256);
  const Tensor rounded = device().Blank(DType::kBf16, 1, 256);
  const AdamScalars scalars = {.lr = 0.1F, .gradient_scale = 1, .correction1 = 1, .correction2 = 1};
  device()->AdamW({.segments = device().Put<Segment>(
                       {{.first = 128, .size = 37, .lr_scale = 1, .exact = true}}),
                   .count = 1,
                   .scalars = device().Put(std::vector{scalars}),
                   .epsilon = 1,
                   .weights = weights.Row<float>(),
                   .gradients = Floats(1, 256).Row<float>(),
                   .first_moments = Floats(1, 256).Row<float>(),
                   .second_moments = Positive(1, 256).Row<float>(),
                   .bf16_weights = rounded.data});
  EXPECT_EQ(device().Get(rounded.Cols(128, 74).Row<float>(), 37),
            device().Get(weights.Row<float>() + 128, 37));
}

TEST_P(OperationTest, AddInOrderGivesTheSameBitsWhicheverReplicaOwnsTheSum) {
  constexpr int kReplicas = 4;
  constexpr int kCount = 8203;
  const std::vector<float> all =
      device().Get(Floats(kReplicas, kCount).Row<float>(), kReplicas * kCount);
  std::vector<float> expected(all.begin(), all.begin() + kCount);
  for (size_t i = kCount; i < all.size(); ++i) expected[i % kCount] += all[i];
  for (int64_t place = 0; place < kReplicas; ++place) {
    std::vector<float> others = all;
    const auto first = others.begin() + place * kCount;
    float* own = device().Put(std::vector(first, first + kCount));
    others.erase(first, first + kCount);
    device()->AddInOrder(
        {own, static_cast<int>(place), kReplicas, device().Put(others), kCount, kCount});
    EXPECT_EQ(device().Get(own, kCount), expected) << place;
  }
}

TEST_P(OperationTest, ConvertAndAddCoverOddSizes) {
  ForRowShapes([&](int rows, int hidden) {
    const Tensor sum = Floats(rows, hidden);
    const Tensor addend = Floats(rows, hidden);
    const Tensor converted = BlankOperand(rows, hidden);
    const Values terms = device().Read(addend);
    Values expected = device().Read(sum);
    for (int i = 0; i < sum.size(); ++i) expected.elements[i] += terms.elements[i];
    device()->Add(sum.Row<float>(), addend.Row<float>(), sum.size());
    device()->Convert(converted, addend);
    Expect("sum", sum, expected);
    Expect("converted", converted, terms);
  });
}

TEST_P(OperationTest, ConvertRoundsTiesToEvenAndKeepsNans) {
  const std::vector<uint32_t> bits = {0x3F808000, 0x3F818000, 0x3F808001, 0xBF817FFF,
                                      0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 0x7F800001};
  const Tensor to = BlankOperand(1, 8);
  device()->Convert(to, Tensor::Dense(device().Put(bits), kF32, 1, 8));
  const Values actual = device().Read(to);
  for (int i = 0; i < 8; ++i) {
    const auto value = std::bit_cast<float>(bits[i]);
    const double expected = GetParam() == kF32 ? value : ToFloat(ToBf16(value));
    const double got = actual(0, i).value;
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(got) : got == expected) << i << ": " << got;
  }
}

TEST_P(OperationTest, MemoryStartsAsZerosAndReplaysRunEveryTime) {
  const Buffer sum = device()->Allocate(2 * sizeof(float), "a sum");
  const float* addend = device().Put<float>({1, 2});
  for (int i = 0; i < 3; ++i) {
    device()->Replay({.owner = &sum}, [&] { device()->Add(sum.As<float>(), addend, 2); });
  }
  EXPECT_EQ(device().Get(sum.As<float>(), 2), (std::vector<float>{3, 6}));
  device()->Fill(sum.data(), 0, sizeof(float));
  EXPECT_EQ(device().Get(sum.As<float>(), 2), (std::vector<float>{0, 6}));
}

INSTANTIATE_TEST_SUITE_P(, OperationTest, testing::Values(DType::kF32, DType::kBf16),
                         [](const auto& test) { return test.param == kF32 ? "fp32" : "bf16"; });

}  // namespace
}  // namespace deeppipe::suite
