// Compares the operations that long sequences and the Llama block add with their references.

#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

TEST_P(OperationTest, AGroupOfQueryHeadsSharesOneHeadOfKeys) {
  CheckAttention(
      {.heads = 6, .width = 10, .queries = {3, 35}, .causal = true, .padding = 2, .group = 3});
  CheckAttention({.heads = 2,
                  .width = 64,
                  .queries = {9, 18},
                  .keys = {20, 4},
                  .dropout = 0.3,
                  .gap = 8,
                  .group = 2});
}

// The lengths fall on both sides of the sizes of the tiles, on either back end.
TEST_P(OperationTest, LongAttentionKeepsDocumentsApartInAnyTiles) {
  CheckAttention({.width = 64,
                  .queries = {1, 130, 20, 97},
                  .causal = true,
                  .padding = 11,
                  .gap = 8,
                  .long_sequences = true});
  CheckAttention({.width = 128,
                  .queries = {5, 99},
                  .causal = true,
                  .padding = 30,
                  .biases = false,
                  .long_sequences = true});
}

TEST_P(OperationTest, LongAttentionAddsUpAGroupOfHeads) {
  CheckAttention({.heads = 4,
                  .width = 64,
                  .queries = {98},
                  .causal = true,
                  .group = 2,
                  .long_sequences = true});
  CheckAttention({.heads = 3,
                  .width = 128,
                  .queries = {70, 3},
                  .causal = true,
                  .padding = 9,
                  .gap = 8,
                  .group = 3,
                  .long_sequences = true});
  CheckAttention({.heads = 2, .width = 6, .queries = {97}, .keys = {201}, .group = 2});
  CheckAttention({.heads = 2, .width = 7, .queries = {140, 4}, .keys = {3, 100}, .group = 2});
}

TEST_P(OperationTest, LongAttentionReadsItsKeysFromACache) {
  for (const int width : {64, 128}) {
    AttentionArgs args = MakeAttention({.width = width,
                                        .queries = {131, 2},
                                        .keys = {160, 120},
                                        .causal = true,
                                        .padding = 5,
                                        .long_sequences = true});
    args.keys = device().Put(std::vector<RowSpan>{{110, 168}, {7, 66}});
    Check({.forward = args});
  }
}

TEST_P(OperationTest, LongAttentionSurvivesScoresThatOverflowAnExponential) {
  AttentionArgs args =
      MakeAttention({.width = 64, .queries = {110}, .causal = true, .long_sequences = true});
  args.q = device().Random(GetParam(), 110, 64, 100);
  Check({.forward = args});
}

TEST_P(OperationTest, RotateTurnsEachHeadEitherWayBetweenPrecisions) {
  const int32_t* positions = device().Put<int32_t>({0, 1, 2, 0, 3});
  for (const int width : {2, 6, 64, 70}) {
    SCOPED_TRACE(width);
    const Tensor in_place = Operand(5, 3 * width, 3);
    const Tensor table = Floats(4, width);
    for (const RotateArgs& args :
         {RotateArgs{positions, table, false, in_place, in_place},
          {positions, table, true, Operand(5, width, 8), BlankFloats(5, width)},
          {positions, table, false, Floats(5, 2 * width), BlankOperand(5, 2 * width, 1)},
          {positions, {}, false, Operand(5, width + 1, 2), BlankFloats(5, width + 1)}}) {
      const Values expected = Expected(device(), args);
      device()->Rotate(args);
      Expect("to", args.to, expected);
    }
  }
}

TEST_P(OperationTest, SwiGluGatesAndItsBackwardPassGatesAgain) {
  for (const bool backward : {false, true}) {
    ForRowShapes([&](int rows, int width) {
      const Tensor out = Operand(rows, width);
      const SwiGluArgs args = {
          .projected = device().Random(GetParam(), rows, 2 * width, rows == 3 ? 200 : 2),
          .out = out,
          .d_out = backward ? out : Tensor(),
          .d_projected = backward ? BlankOperand(rows, 2 * width) : Tensor()};
      const SwiGluResults expected = Expected(device(), args);
      device()->SwiGlu(args);
      Expect("out", args.out, expected.out);
      Expect("d_projected", args.d_projected, expected.d_projected);
    });
  }
}

TEST_P(OperationTest, WithoutABiasTheNormSubtractsNoMean) {
  ForRowShapes([&](int rows, int hidden) {
    AddNormArgs forward = MakeLayerNorm(rows, hidden);
    forward.bias = {};
    forward.out = forward.residual;
    forward.epsilon = 0.3F;
    Check(forward);
    AddNormBackwardArgs backward = MakeLayerNormBackward(rows, hidden);
    backward.d_bias = {};
    backward.d_residual = backward.d_out;
    Check(backward);
  });
}

TEST_P(OperationTest, ApplyGainScalesAndShiftsEachColumn) {
  for (const bool biased : {false, true}) {
    ForRowShapes([&](int rows, int hidden) {
      const ApplyGainArgs args = {.normalized = Operand(rows, hidden),
                                  .gain = Floats(1, hidden),
                                  .bias = biased ? Floats(1, hidden) : Tensor(),
                                  .out = BlankOperand(rows, hidden)};
      const Values expected = Expected(device(), args);
      device()->ApplyGain(args);
      Expect("out", args.out, expected);
    });
  }
}

}  // namespace
}  // namespace deeppipe::suite
