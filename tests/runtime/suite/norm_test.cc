// Compares the fused sum, dropout and norm with its reference, in both passes.

#include <algorithm>
#include <utility>
#include <vector>

#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

TEST_P(OperationTest, AddNormNormalisesTheSumWithADroppedBranch) {
  for (const double rate : {0.0, 0.25}) {
    ForRowShapes([&](int rows, int hidden) {
      AddNormArgs args = MakeLayerNorm(rows, hidden);
      args.alpha = 5.5F;
      args.branch = Operand(rows, hidden);
      args.dropout = device().MakeDropout(rate);
      args.out = rate == 0 ? BlankFloats(rows, hidden) : args.residual;
      args.operand = BlankOperand(rows, hidden);
      Check(args);
      const Tensor converted = BlankOperand(rows, hidden);
      device()->Convert(converted, args.out);
      EXPECT_TRUE(device().Get(converted.data, converted.bytes()) ==
                  device().Get(args.operand.data, converted.bytes()));
    });
  }
}

TEST_P(OperationTest, AddNormWithoutABranchIsLayerNorm) {
  ForRowShapes([&](int rows, int hidden) {
    AddNormArgs args = MakeLayerNorm(rows, hidden);
    args.operand = BlankOperand(rows, hidden);
    Check(args);
  });
}

TEST_P(OperationTest, LayerNormKeepsItsAccuracyFarFromZero) {
  AddNormArgs args = MakeLayerNorm(3, 64);
  Values values = device().Read(args.residual);
  for (Real& element : values.elements) element += 1000;
  device().Write(args.residual, values);
  args.out = BlankFloats(3, 64);
  Check(args);
}

TEST_P(OperationTest, AddNormWithoutGainIsAGatedSum) {
  for (const bool gated : {false, true}) {
    ForRowShapes([&](int rows, int hidden) {
      Check(AddNormArgs{.residual = Floats(rows, hidden),
                        .branch = Operand(rows, hidden),
                        .dropout = device().MakeDropout(0.5),
                        .gate = gated ? Floats(1, 1) : Tensor(),
                        .out = BlankFloats(rows, hidden)});
    });
  }
}

TEST_P(OperationTest, AddNormBackwardSplitsTheGradientInPlace) {
  for (const double rate : {0.0, 0.25}) {
    ForRowShapes([&](int rows, int hidden) {
      AddNormBackwardArgs args = MakeLayerNormBackward(rows, hidden);
      args.alpha = 5.5F;
      args.dropout = device().MakeDropout(rate);
      args.d_residual = rate == 0 ? BlankFloats(rows, hidden) : args.d_out;
      args.d_branch = BlankOperand(rows, hidden);
      args.d_branch_bias = Floats(1, hidden);
      Check(args);
    });
  }
}

TEST_P(OperationTest, LayerNormBackwardAddsIntoTheStream) {
  ForRowShapes([&](int rows, int hidden) {
    AddNormBackwardArgs args = MakeLayerNormBackward(rows, hidden);
    args.d_residual = args.d_sum = Floats(rows, hidden);
    args.dropout = device().MakeDropout(0.25);
    args.d_branch = BlankOperand(rows, hidden);
    args.d_branch_bias = Floats(1, hidden);
    Check(args);
  });
}

TEST_P(OperationTest, ASumAndANormHaveTheSameBitsInOneCallAsInTwo) {
  ForRowShapes([&](int rows, int hidden) {
    const Dropout dropout = device().MakeDropout(0.25);
    const AddNormArgs norm = MakeLayerNorm(rows, hidden);
    const Tensor branch = Operand(rows, hidden);
    const Tensor d_out = Floats(rows, hidden);
    const auto results = [&](bool fused) {
      const Tensor stream = BlankFloats(rows, hidden);
      const Tensor d_stream = BlankFloats(rows, hidden);
      const Tensor sums = Floats(3, hidden);
      device()->Fill(sums.data, 0, sums.bytes());
      AddNormArgs forward = norm;
      forward.operand = BlankOperand(rows, hidden);
      forward.branch = branch;
      forward.dropout = dropout;
      forward.sum = stream;
      const Tensor d_branch = BlankOperand(rows, hidden);
      AddNormBackwardArgs backward = {.d_out = d_out,
                                      .d_sum = norm.residual,
                                      .dropout = dropout,
                                      .gain = norm.gain,
                                      .normalized = norm.normalized,
                                      .inverse_deviation = norm.inverse_deviation,
                                      .d_residual = d_stream,
                                      .d_branch = d_branch,
                                      .d_gain = sums.Rows(0, 1),
                                      .d_bias = sums.Rows(1, 1),
                                      .d_branch_bias = sums.Rows(2, 1)};
      if (!fused) {
        Check(AddNormArgs{.residual = std::exchange(forward.residual, stream),
                          .branch = std::exchange(forward.branch, {}),
                          .dropout = std::exchange(forward.dropout, {}),
                          .sum = std::exchange(forward.sum, {})});
        backward.d_branch = backward.d_branch_bias = {};
      }
      Check(forward);
      device()->AddNormBackward(backward);
      if (!fused) {
        device()->AddNormBackward({.d_out = d_stream,
                                   .dropout = dropout,
                                   .d_branch = d_branch,
                                   .d_branch_bias = sums.Rows(2, 1)});
      }
      std::vector<std::vector<std::byte>> bytes;
      for (const Tensor& tensor : {stream, forward.operand, d_stream, d_branch, sums}) {
        bytes.push_back(device().Get(tensor.data, tensor.bytes()));
      }
      return bytes;
    };
    EXPECT_TRUE(results(true) == results(false));
  });
}

TEST_P(OperationTest, AddNormMayKeepItsMaskForTheBackwardPass) {
  ForRowShapes([&](int rows, int hidden) {
    Dropout dropout = device().MakeDropout(0.25);
    dropout.kept_mask = device().Put(std::vector<uint8_t>(rows * Dropout::MaskBytes(hidden)));
    Check(AddNormArgs{.residual = Floats(rows, hidden),
                      .branch = Operand(rows, hidden),
                      .dropout = dropout,
                      .out = BlankFloats(rows, hidden)});
    Check(AddNormBackwardArgs{
        .d_out = Floats(rows, hidden), .dropout = dropout, .d_branch = BlankOperand(rows, hidden)});
  });
}

TEST_P(OperationTest, AddNormBackwardWithoutGainFindsTheGatesGradient) {
  for (const bool gated : {false, true}) {
    ForRowShapes([&](int rows, int hidden) {
      Check(AddNormBackwardArgs{.d_out = Floats(rows, hidden),
                                .dropout = device().MakeDropout(0.5),
                                .gate = gated ? Floats(1, 1) : Tensor(),
                                .branch = gated ? Operand(rows, hidden) : Tensor(),
                                .d_branch = BlankOperand(rows, hidden),
                                .d_gate = gated ? Floats(1, 1) : Tensor(),
                                .d_branch_bias = Floats(1, hidden)});
    });
  }
}

TEST_P(OperationTest, AReplayCompletesEverySumOverRowsWithTheSameBits) {
  constexpr int kNorms = 14;
  const auto gradients = [&](bool replayed, AddNormBackwardArgs args) {
    const Tensor sums = Floats(3 * kNorms, args.d_out.cols);
    device()->Fill(sums.data, 0, sums.bytes());
    const auto operations = [&] {
      // More sums than a GPU completes at once, and then one of them twice more.
      for (int turn = 0; turn < kNorms + 2; ++turn) {
        const int first = 3 * std::min(turn, kNorms - 1);
        args.d_gain = sums.Rows(first, 1);
        args.d_bias = sums.Rows(first + 1, 1);
        args.d_branch_bias = sums.Rows(first + 2, 1);
        device()->AddNormBackward(args);
      }
    };
    replayed ? device()->Replay({.owner = sums.data}, operations) : operations();
    return device().Get(sums.Row<float>(), sums.size());
  };
  AddNormBackwardArgs args = MakeLayerNormBackward(70, 37);
  args.d_branch = BlankOperand(70, 37);
  const std::vector<float> alone = gradients(false, args);
  EXPECT_EQ(std::ranges::count(alone, 0.0F), 0);
  EXPECT_EQ(gradients(true, args), alone);
}

}  // namespace
}  // namespace deeppipe::suite
