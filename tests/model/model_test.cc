// The model's constants, its initialisation, and its backward pass against finite differences.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "engine/feed.h"
#include "model/choices.h"
#include "model/config.h"
#include "model/pass/observer.h"
#include "model/section.h"
#include "model/spec/dropout_sites.h"
#include "model/spec/positions.h"
#include "model/working_memory.h"
#include "runtime/bf16.h"
#include "runtime/cpu/cpu.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

using proto::ModelConfig;

ModelSpec SpecOf(ModelConfig::Norm norm, Depth depth,
                 ModelConfig::Activation activation = ModelConfig::GELU) {
  // Some blocks then end inside a layer, and the gates need padding.
  ModelConfig model;
  model.set_norm(WordOf(norm));
  model.set_encoder_layers(depth.encoder);
  model.set_decoder_layers(depth.decoder);
  model.set_streams(depth.has_both() ? 3 : 4);
  model.set_residual_blocks(depth.encoder > 0 ? 3 : 1);
  return {.depth = depth,
          .hidden = 8,
          .ffn = 12,
          .heads = 2,
          .vocabulary = 11,
          .share_embeddings = false,
          .activation = activation,
          .encoder_scheme = SchemeOf(model, Stack::kEncoder),
          .decoder_scheme = SchemeOf(model, Stack::kDecoder),
          .capacity = 16};
}

double Dot(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double Distance(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - b[i], 2);
  return std::sqrt(sum);
}

// A whole model on the CPU, with one micro-batch of three pairs.
class WholeModel : private Observer {
 public:
  explicit WholeModel(const ModelSpec& spec)
      : spec_(spec),
        table_(spec),
        section_(spec_, {0, spec.units()}, table_),
        parameters_(table_, {.precision = spec.precision}, *backend_),
        feed_(spec_, {.windows = 1, .eos = 2, .mask = 3}, *backend_) {
    backend_->Prepare(ExtentsOf(spec));
    const auto bind = [&](Arena arena) {
      scratch_ = BindScratch(arena, spec_, {.logit_rows = 5, .last_slices = spec.slices()});
      memory_ = arena.Take(spec.precision, spec.capacity, spec.hidden);
      const auto take = [&](int64_t bytes) { return std::span(arena.TakeBytes(bytes), bytes); };
      slots_ = {take(section_.KeptBytes(Mode::kTrain)), take(section_.GradientBytes())};
      return arena.used();
    };
    block_ = backend_->Allocate(bind(Arena()), "the test's memory");
    bind(Arena(block_.span()));
    std::ranges::copy(PositionTable(spec), scratch_.position_table.Row<float>());
    const Microbatch pairs = {
        .tokens = {{4, 5, 6, 2, 2, 9, 9, 10, 4, 2}, {7, 8, 2, 5, 5, 10, 6, 2, 2}},
        .lengths = {{4, 3}, {1, 5}, {5, 1}}};
    feed_.Pack({&pairs, 1}, 1);
    for (const TensorInfo& tensor : tensors()) InitialValues(tensor, 1, Weights(tensor));
  }

  const std::vector<TensorInfo>& tensors() const { return table_.tensors(); }
  std::span<float> Weights(const TensorInfo& tensor) {
    return {weights_.data() + tensor.first, static_cast<size_t>(tensor.size())};
  }

  // Trains on the batch from zero gradients, and returns the loss.
  double Train(Mode mode, bool split) {
    std::fill_n(parameters_.gradients(), table_.size(), 0.0F);
    const Pass pass = PassIn(mode);
    section_.Forward(pass, slots_);
    if (split) {
      section_.BackwardInput(pass, slots_);
      section_.BackwardWeight(pass, slots_);
    } else {
      section_.Backward(pass, {slots_.kept});
    }
    std::copy_n(scratch_.losses.Row<float>(), scratch_.losses.size(), feed_.row_losses(0));
    return feed_.SumLosses(0, {0, spec_.capacity}).loss /
           static_cast<double>(feed_.target_tokens());
  }
  std::vector<float> Gradients() const {
    return {parameters_.gradients(), parameters_.gradients() + table_.size()};
  }

  std::vector<float> Output() {
    Pass pass = PassIn(Mode::kEvaluate);
    pass.observer = this;
    section_.Forward(pass, {});
    return output_;
  }

 private:
  Pass PassIn(Mode mode) {
    static constexpr auto kNoPoll = [] {};
    for (const TensorInfo& tensor : tensors()) parameters_.Write(tensor, Weights(tensor));
    const Batch& batch = feed_.batch(0);
    return {*backend_, parameters_, scratch_, mode, batch, memory_.Rows(0, batch.encoder.rows),
            kNoPoll};
  }
  void AtHead(const Tensor& output) override {
    output_.assign(output.Row<float>(), output.Row<float>(feed_.target_tokens()));
  }

  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1);
  ModelSpec spec_;
  TensorTable table_;
  Section section_;
  Parameters parameters_;
  std::vector<float> weights_ = std::vector<float>(table_.size());
  Feed feed_;
  Buffer block_;
  Scratch scratch_;
  Tensor memory_;
  PartSlots slots_;
  std::vector<float> output_;
};

TEST(DeepNorm, HasThePapersConstants) {
  const auto expect = [](Stack stack, Depth depth, double alpha, double beta) {
    EXPECT_NEAR(SpecOf(ModelConfig::DEEPNORM, depth).scheme(stack).alpha, alpha, 5e-5);
    EXPECT_NEAR(SpecOf(ModelConfig::DEEPNORM, depth).scheme(stack).beta, beta, 5e-6);
  };
  expect(Stack::kEncoder, {1000, 0}, 6.6874, 0.10574);
  expect(Stack::kDecoder, {0, 1000}, 6.6874, 0.10574);
  expect(Stack::kEncoder, {500, 500}, 5.6482, 0.12476);
  expect(Stack::kDecoder, {500, 500}, 6.2233, 0.11362);
}

TEST(Initialisation, ScalesOnlyValuesOutputsAndFeedForwardByBeta) {
  ModelSpec spec = SpecOf(ModelConfig::DEEPNORM, {2, 3});
  spec.hidden = 64;
  spec.head_dim = spec.hidden / spec.heads;
  spec.ffn = 192;
  spec.vocabulary = 100;
  spec.neutral_start = false;
  const TensorTable table = WholeTable(spec);
  for (const TensorInfo& tensor : table.tensors()) {
    SCOPED_TRACE(tensor.name);
    const auto has = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
    std::vector<float> values(tensor.size());
    InitialValues(tensor, 7, values);
    if (tensor.shape.size() == 1) {
      EXPECT_EQ(values, std::vector<float>(values.size(), has("norm.weight") ? 1 : 0));
      continue;
    }
    const double beta =
        tensor.name.starts_with("encoder") ? spec.encoder_scheme.beta : spec.decoder_scheme.beta;
    const double gain = has("q_proj") || has("k_proj") ? 1 : beta;
    const double expected =
        has("layers") ? gain * std::sqrt(2.0 / (has("ffn") ? 256 : 128)) : 0.125;
    EXPECT_NEAR(std::sqrt(Dot(values, values) / std::ssize(values)) / expected, 1, 0.04);
  }
}

TEST(Initialisation, OfPostLnInitShrinksLowLayers) {
  const TensorTable table = WholeTable(SpecOf(ModelConfig::POST_LN_INIT, {0, 4}));
  std::map<std::string, float> deviations;
  for (const TensorInfo& tensor : table.tensors()) deviations[tensor.name] = tensor.deviation;
  EXPECT_FLOAT_EQ(deviations["decoder.layers.3.ffn.fc1.weight"], std::sqrt(0.1F));
  EXPECT_FLOAT_EQ(deviations["decoder.layers.0.ffn.fc1.weight"], std::sqrt(0.1F) / 4);
}

TEST(Initialisation, OfPreLnShrinksOnlyTheMatricesThatEndABranch) {
  const TensorTable table = WholeTable(SpecOf(ModelConfig::PRE_LN, {0, 8}));
  std::map<std::string, float> deviations;
  for (const TensorInfo& tensor : table.tensors()) deviations[tensor.name] = tensor.deviation;
  EXPECT_FLOAT_EQ(deviations["decoder.layers.3.ffn.fc1.weight"], std::sqrt(0.1F));
  EXPECT_FLOAT_EQ(deviations["decoder.layers.3.ffn.fc2.weight"], std::sqrt(0.1F) / 4);
  EXPECT_FLOAT_EQ(deviations["decoder.layers.0.self_attn.out_proj.weight"], std::sqrt(0.125F) / 4);
}

// ReLU's kink would spoil finite differences. The comparison with torchscale checks its gradient.
std::vector<ModelConfig::Activation> SmoothActivations() {
  std::vector<ModelConfig::Activation> activations = AllChoices<ModelConfig::Activation>();
  std::erase(activations, ModelConfig::RELU);
  return activations;
}

// Every norm, activation and block of the schema is tested, so a new one needs no line here.
class EachModel
    : public testing::TestWithParam<
          std::tuple<ModelConfig::Norm, Depth, ModelConfig::Activation, ModelConfig::Block>> {
 protected:
  // No weight stays at 0 or 1, where a wrong gradient could hide. SwiGLU multiplies two
  // projections, so with as much noise its loss would curve too sharply for finite differences.
  EachModel() {
    const float noise = Spec().block.gated ? 0.1F : 0.25F;
    for (const TensorInfo& tensor : model_.tensors()) {
      for (float& weight : model_.Weights(tensor)) weight += noise * Normal();
    }
  }
  static ModelSpec Spec() {
    const auto [norm, depth, activation, block] = GetParam();
    ModelSpec spec = SpecOf(norm, depth, activation);
    ModelConfig model;
    model.set_block(WordOf(block));
    spec.block = TraitsOf(model);
    if (spec.block.rotary) {
      spec.head_group = 2;
      spec.qk_norm = depth.encoder == 0;
      spec.rope_theta = 10;
    }
    spec.dropout = spec.attention_dropout = 0.2;
    spec.label_smoothing = 0.1F;
    return spec;
  }
  float Normal() { return std::normal_distribution<float>()(random_); }

  WholeModel model_{Spec()};
  std::mt19937 random_{3};  // NOLINT(cert-msc*)
};

// Along the gradient itself, and along a random direction, for every tensor.
TEST_P(EachModel, BackwardAgreesWithFiniteDifferences) {
  constexpr float kStep = 5e-3F;
  constexpr double kLossRounding = 5e-7;
  model_.Train(Mode::kTrain, true);
  const std::vector<float> gradients = model_.Gradients();
  for (const TensorInfo& tensor : model_.tensors()) {
    const std::span<float> weights = model_.Weights(tensor);
    const std::vector<float> before(weights.begin(), weights.end());
    const auto gradient = std::span(gradients).subspan(tensor.first, tensor.size());
    std::vector<float> random(weights.size());
    std::ranges::generate(random, [&] { return Normal(); });
    for (const std::span<const float> direction : {gradient, std::span<const float>(random)}) {
      const double length = std::sqrt(Dot(direction, direction)) + 1e-30;
      const auto loss_at = [&](double step) {
        for (size_t i = 0; i < weights.size(); ++i) {
          weights[i] = static_cast<float>(before[i] + step * direction[i] / length);
        }
        return model_.Train(Mode::kTrain, false);
      };
      // Two central differences, combined so that their leading errors cancel.
      const auto slope = [&](double step) { return (loss_at(step) - loss_at(-step)) / (2 * step); };
      EXPECT_NEAR((4 * slope(kStep) - slope(2 * kStep)) / 3, Dot(gradient, direction) / length,
                  5e-3 * std::sqrt(Dot(gradient, gradient)) + kLossRounding / kStep)
          << tensor.name;
    }
    std::ranges::copy(before, weights.begin());
  }
}

TEST_P(EachModel, SplittingAndRecomputingChangeNoBit) {
  const double loss = model_.Train(Mode::kTrain, true);
  const std::vector<float> split = model_.Gradients();
  for (const Mode mode : {Mode::kTrain, Mode::kRecompute}) {
    EXPECT_EQ(model_.Train(mode, false), loss);
    EXPECT_TRUE(model_.Gradients() == split);
  }
}

INSTANTIATE_TEST_SUITE_P(, EachModel,
                         testing::Combine(testing::ValuesIn(AllChoices<ModelConfig::Norm>()),
                                          testing::Values(Depth{2, 2}, Depth{0, 2}, Depth{2, 0}),
                                          testing::ValuesIn(SmoothActivations()),
                                          testing::ValuesIn(AllChoices<ModelConfig::Block>())));

TEST(AttentionResiduals, StartAsPreLn) {
  const auto output = [](ModelConfig::Norm norm) {
    ModelSpec spec = SpecOf(norm, {4, 5});
    spec.norm_eps = 1e-12F;
    return WholeModel(spec).Output();
  };
  const std::vector<float> expected = output(ModelConfig::PRE_LN);
  EXPECT_LT(Distance(output(ModelConfig::ATTN_RES), expected),
            1e-5 * std::sqrt(Dot(expected, expected)));
}

// The planner adds up units, and takes a repeated one for the one before it.
TEST(Sections, KeepWhatTheirUnitsAddUpToUnderEveryNorm) {
  for (const ModelConfig::Norm norm : AllChoices<ModelConfig::Norm>()) {
    const ModelSpec spec = SpecOf(norm, {11, 13});
    for (const Mode mode : {Mode::kTrain, Mode::kRecompute}) {
      const auto bytes = [&](Range units) {
        TensorTable table(spec);
        const Section section(spec, units, table);
        return std::pair(section.EntryBytes(), section.KeptBytes(mode) - section.EntryBytes());
      };
      int64_t sum = 0;
      for (int first = spec.layer_units().end() - 1; first > 0; --first) {
        sum += bytes({first, 1}).second;
        const Range rest = {first, spec.layer_units().end() - first};
        EXPECT_EQ(bytes(rest), std::pair(bytes({first, 1}).first, sum)) << WordOf(norm) << first;
        EXPECT_TRUE(!RepeatsTheUnitBefore(spec, first) ||
                    bytes({first, 1}) == bytes({first - 1, 1}));
      }
    }
  }
}

TEST(Slices, CoverTheVocabularyOnceAndStartAligned) {
  for (const int vocabulary : {5, 8192, 8193, 16385, 50257, 250000, 1048575, 1048576}) {
    const ModelSpec spec = {.vocabulary = vocabulary};
    int next = 0;
    for (int slice = 0; slice < spec.slices(); ++slice) {
      const Range tokens = spec.Slice(slice);
      EXPECT_EQ(tokens.first, next);
      EXPECT_EQ(tokens.first % 128, 0);
      EXPECT_TRUE(0 < tokens.count && tokens.count <= spec.Slice(0).count);
      next = tokens.end();
    }
    EXPECT_EQ(next, vocabulary);
    EXPECT_LE(spec.Slice(0).count, ModelSpec::kMaxSliceTokens);
  }
}

TEST(Slices, ArePaddedWithRowsThatNoTensorOrSegmentHolds) {
  ModelSpec spec = SpecOf(ModelConfig::DEEPNORM, {0, 1});
  spec.vocabulary = 50257;
  spec.hidden = 768;
  spec.head_dim = spec.hidden / spec.heads;
  TensorTable table(spec);
  const Parameter last = table.AddOutputRows(spec.Slice(spec.slices() - 1));
  EXPECT_EQ(last.rows, 6488);
  EXPECT_GE(table.size(), last.size());
  EXPECT_EQ(table.parameter_count(), 6481 * 768);
  EXPECT_EQ(table.segments().back().first + table.segments().back().size, 6481 * 768);
}

TEST(DropoutSites, AreDistinctForAnyKindOfSublayerAtAnyDepth) {
  std::set<uint32_t> sites = {EmbeddingSite(Stack::kEncoder), EmbeddingSite(Stack::kDecoder)};
  for (const Stack stack : kStacks) {
    for (const int layer : {0, 1, 2, 99'998, 99'999}) {
      for (int kind = 0; kind < 7; ++kind) {
        const uint32_t site = SublayerSite({stack, layer}, kind);
        EXPECT_TRUE(sites.insert(site).second && sites.insert(site + 1).second) << site;
      }
    }
  }
}

TEST(Description, GivesThePapersCountsOfParametersAndTheArithmeticOfAPair) {
  ModelSpec spec = SpecOf(ModelConfig::DEEPNORM, {500, 500});
  spec.hidden = 512;
  spec.head_dim = spec.hidden / spec.heads;
  spec.ffn = 2048;
  spec.share_embeddings = true;
  EXPECT_EQ(CountParameters(spec), int64_t{500} * (3'152'384 + 4'204'032) + 11 * 512);

  // With a source of 3 tokens and a target of 2, at a width of 8 and an inner width of 12.
  const ModelDescription small(SpecOf(ModelConfig::DEEPNORM, {1, 1}));
  const int encoder = 3 * (4 * 64 + 2 * 96) + 2 * 8 * 3 * 3;
  const int decoder = 2 * (6 * 64 + 2 * 96) + 3 * 2 * 64 + 8 * 2 * 2 + 2 * 8 * 2 * 3;
  EXPECT_EQ(small.TrainingFlops(3, 2), 6 * (encoder + decoder + 2 * 8 * 11));
  EXPECT_EQ(small.extents().widest, 3 * 8);
}

// There a branch is below bf16's rounding of the stream, so a bf16 stream would lose most of it.
TEST(Bf16, KeepsTheBranchesOfAThousandLayers) {
  ModelSpec spec = SpecOf(ModelConfig::DEEPNORM, {500, 500});
  spec.hidden = 16;
  spec.head_dim = spec.hidden / spec.heads;
  WholeModel exact(spec);
  // A look-up reads rounded rows in bf16. That changes the stream's start, and not its branches.
  for (const TensorInfo& tensor : exact.tensors()) {
    if (!tensor.name.ends_with("embed_tokens.weight")) continue;
    for (float& weight : exact.Weights(tensor)) weight = ToFloat(ToBf16(weight));
  }
  spec.precision = DType::kBf16;
  const std::vector<float> rounded = WholeModel(spec).Output();
  const std::vector<float> output = exact.Output();
  for (const TensorInfo& tensor : exact.tensors()) {
    if (tensor.name.ends_with("out_proj.weight") || tensor.name.ends_with("fc2.weight")) {
      std::ranges::fill(exact.Weights(tensor), 0);
    }
  }
  EXPECT_GT(Distance(rounded, output), 0);
  EXPECT_LT(Distance(rounded, output), 0.02 * Distance(exact.Output(), output));
}

}  // namespace
}  // namespace deeppipe
