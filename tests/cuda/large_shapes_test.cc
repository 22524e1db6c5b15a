// The shapes at which our kernels change how they divide work, beyond those of the shared suite.
#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

class LargeShapeTest : public OperationTest {
 protected:
  void SetUp() override {
    OperationTest::SetUp();
    if (IsSkipped()) return;
    device()->Prepare(
        {.precision = GetParam(), .rows = 2100, .hidden = 8192, .widest = 3 * 8192, .heads = 4});
  }

  void CheckLayerNorm(int rows, int hidden) {
    SCOPED_TRACE(fmt::format("{} rows of {}", rows, hidden));
    AddNormArgs forward = MakeLayerNorm(rows, hidden);
    forward.branch = Operand(rows, hidden);
    forward.dropout = device().MakeDropout(0.1);
    forward.out = BlankFloats(rows, hidden);
    Check(forward);
    AddNormBackwardArgs backward = MakeLayerNormBackward(rows, hidden);
    backward.d_residual = backward.d_out;
    backward.d_branch = BlankOperand(rows, hidden);
    backward.d_branch_bias = Floats(1, hidden);
    Check(backward);
  }
};

TEST_P(LargeShapeTest, AttentionTakes1024Tokens) {
  CheckAttention({.width = 8, .queries = {3, 1024}, .causal = true, .padding = 20});
  CheckAttention({.width = 64, .queries = {18}, .keys = {1024}, .dropout = 0.1});
  CheckAttention({.width = 64, .queries = {1024}, .keys = {18}, .dropout = 0.1});
}

TEST_P(LargeShapeTest, AttentionTakesManySequencesInOneWindow) {
  CheckAttention({.width = 8, .queries = std::vector<int>(37, 1), .keys = std::vector<int>(37, 2)});
}

TEST_P(LargeShapeTest, AttentionTakesSequencesThatEndWithTheirTiles) {
  CheckAttention({.heads = 2, .width = 80, .queries = {16, 32, 5, 16, 11}, .causal = true});
}

TEST_P(LargeShapeTest, AttentionMixesSentencesOnBothSidesOfTwoTiles) {
  const std::vector<int> lengths = {32, 33, 16, 17, 1, 31};
  for (const bool causal : {false, true}) {
    CheckAttention({.width = 64, .queries = lengths, .causal = causal, .dropout = 0.2});
  }
  CheckAttention({.heads = 2, .width = 24, .queries = lengths, .keys = {1, 5, 32, 33, 17, 16}});
  CheckAttention({.width = 64, .queries = {3, 17}, .keys = {30, 19}, .causal = true});
}

TEST_P(LargeShapeTest, AttentionTakesHeadsOf64WithAndWithoutWholeVectors) {
  for (const int gap : {0, 3}) {
    CheckAttention({.heads = 2,
                    .width = 64,
                    .queries = {5, 40, 20},
                    .keys = {35, 7, 2},
                    .padding = 19,
                    .gap = gap});
  }
}

TEST_P(LargeShapeTest, EmbeddingGradientAddsATokenOfManyRows) {
  for (const int rows : {8, 9, 27}) {
    std::vector<int32_t> tokens(rows, 1);
    tokens[0] = rows == 8 ? 1 : 0;
    std::vector<int32_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    const EmbedBackwardArgs args = {.tokens = device().Put(tokens),
                                    .rows_by_token = device().Put(order),
                                    .dropout = device().MakeDropout(0.25),
                                    .d_out = Floats(rows, 20),
                                    .d_table = Floats(3, 20)};
    const Values d_table = Expected(device(), args);
    device()->EmbedBackward(args);
    Expect("d_table", args.d_table, d_table);
  }
}

TEST_P(LargeShapeTest, AttentionClearsAnEmptyMicrobatch) {
  CheckAttention({.heads = 2, .width = 8, .padding = 19});
}

TEST_P(LargeShapeTest, LayerNormTakesRowsOfOneWarpToAWholeBlock) {
  for (const int hidden : {512, 520, 8192}) CheckLayerNorm(9, hidden);
}

TEST_P(LargeShapeTest, LayerNormBackwardGivesABlockSeveralTurnsOfRows) {
  CheckLayerNorm(2100, 257);
}

TEST_P(LargeShapeTest, BiasGradientsSumManySlabsOfRows) {
  Check(LinearBackwardInputArgs{.dy = Operand(8300, 2),
                                .weight = Operand(2, 9),
                                .activation = Activation::kGelu,
                                .kept = Operand(8300, 9),
                                .dx = BlankOperand(8300, 9),
                                .d_bias = Floats(1, 9)});
}

INSTANTIATE_TEST_SUITE_P(, LargeShapeTest, testing::Values(DType::kF32, DType::kBf16),
                         [](const auto& test) { return test.param == kF32 ? "fp32" : "bf16"; });

}  // namespace
}  // namespace deeppipe::suite
