#include <cmath>

#include "runtime/bf16.h"
#include "tests/runtime/suite/fixture.h"

namespace deeppipe::suite {
namespace {

using Doubles = std::vector<double>;

double Norm(const Doubles& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

// The rounds in double precision, as X <- a X + (b X X^T + c (X X^T)^2) X.
Doubles Orthogonalized(Doubles x, MuonShape shape) {
  const size_t rows = shape.rows;
  const size_t cols = shape.cols;
  const double norm = Norm(x);
  for (double& value : x) value /= norm;
  for (int round = 0; round < 5; ++round) {
    Doubles gram(rows * rows);
    for (size_t i = 0; i < gram.size(); ++i) {
      const double* row = &x[i / rows * cols];
      gram[i] = std::inner_product(row, row + cols, &x[i % rows * cols], 0.0);
    }
    const auto times_gram = [&](const Doubles& right) {
      Doubles product(right.size());
      for (size_t i = 0; i < gram.size(); ++i) {
        for (size_t col = 0; col < cols; ++col)
          product[i / rows * cols + col] += gram[i] * right[i % rows * cols + col];
      }
      return product;
    };
    const Doubles once = times_gram(x);
    const Doubles twice = times_gram(once);
    for (size_t i = 0; i < x.size(); ++i)
      x[i] = 3.4445 * x[i] - 4.775 * once[i] + 2.0315 * twice[i];
  }
  return x;
}

struct Trial {
  Trial(Device& device, MuonShape shape) : size(shape.size()) {
    for (std::vector<float>* values : {&weights, &gradients, &momentum}) {
      *values = device.Get(device.Random(kF32, shape.rows, shape.cols).Row<float>(), size);
    }
  }
  MuonMatrix On(Device& device) const {
    return {device.Put(weights), device.Put(gradients), device.Put(momentum),
            device.Put(std::vector<Bf16>(size)), 0.5F};
  }

  size_t size;
  std::vector<float> weights;
  std::vector<float> gradients;
  std::vector<float> momentum;
};

void Update(Device& device, const std::vector<MuonMatrix>& matrices, MuonShape shape, int rooms,
            int skip = 0) {
  const auto bytes = static_cast<size_t>(rooms * MuonRoom::Bytes(shape));
  device->Muon(
      {.matrices = device.Put(matrices),
       .count = static_cast<int>(matrices.size()),
       .shape = shape,
       .scalars = device.Put<AdamScalars>({{.lr = 0.2F, .gradient_scale = 8, .skip = skip}}),
       .weight_decay = 0.3F,
       .room = {device.Put(std::vector(bytes, std::byte{0xFF})), bytes}});
}

// The last shape is too large for a GPU to batch, and its norm has two parts.
TEST_P(OperationTest, MuonFollowsNewtonSchulzWithinTheErrorOfBf16) {
  if (GetParam() != DType::kBf16) return;
  for (const MuonShape shape : {MuonShape{1, 9}, {24, 24}, {37, 70}, {131, 66}, {264, 272}}) {
    SCOPED_TRACE(fmt::format("{} by {}", shape.rows, shape.cols));
    const Trial trial(device(), shape);
    const MuonMatrix matrix = trial.On(device());
    Update(device(), {matrix}, shape, 1);
    const std::vector<float> momentum = device().Get(matrix.momentum, trial.size);
    const std::vector<float> weights = device().Get(matrix.weights, trial.size);
    const std::vector<Bf16> rounded =
        device().Get(static_cast<Bf16*>(matrix.bf16_weights), trial.size);
    Doubles update(trial.size);
    for (size_t i = 0; i < trial.size; ++i) {
      const double fresh = 0.05 * 8 * trial.gradients[i];
      ASSERT_NEAR(momentum[i], 0.95 * trial.momentum[i] + fresh, 1e-5);
      ASSERT_EQ(rounded[i].bits, ToBf16(weights[i]).bits);
      update[i] = 0.95 * momentum[i] + fresh;
    }
    const Doubles expected = Orthogonalized(update, shape);
    const double step = 0.1 * 0.2 * std::sqrt(std::max(shape.rows, shape.cols));
    Doubles errors(trial.size);
    for (size_t i = 0; i < trial.size; ++i)
      errors[i] = (0.97 * trial.weights[i] - weights[i]) / step - expected[i];
    EXPECT_LT(Norm(errors), 0.04 * Norm(expected));
    EXPECT_EQ(device().Get(matrix.gradients, trial.size), std::vector<float>(trial.size));
  }
}

TEST_P(OperationTest, MuonGivesAMatrixTheSameBitsAloneAndAmongOthers) {
  const MuonShape shape = {20, 11};
  const Trial trial(device(), shape);
  const Trial other(device(), shape);
  const MuonMatrix alone = trial.On(device());
  const std::vector together = {other.On(device()), trial.On(device()), trial.On(device())};
  Update(device(), {alone}, shape, 1);
  Update(device(), together, shape, 2);
  for (const int place : {1, 2}) {
    EXPECT_EQ(device().Get(together[place].weights, trial.size),
              device().Get(alone.weights, trial.size));
  }
}

TEST_P(OperationTest, ASkippedMuonStepOnlyClearsGradients) {
  const MuonShape shape = {5, 12};
  Trial trial(device(), shape);
  trial.gradients[3] = NAN;
  const MuonMatrix matrix = trial.On(device());
  Update(device(), {matrix}, shape, 1, /*skip=*/1);
  EXPECT_EQ(device().Get(matrix.weights, trial.size), trial.weights);
  EXPECT_EQ(device().Get(matrix.momentum, trial.size), trial.momentum);
  EXPECT_EQ(device().Get(matrix.gradients, trial.size), std::vector<float>(trial.size));
}

}  // namespace
}  // namespace deeppipe::suite
