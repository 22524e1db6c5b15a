// How replicas share out the optimizer's work, and what they send one another for it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <random>

#include "model/config.h"
#include "model/section.h"
#include "parallel/executor.h"
#include "parallel/plan/parameter_transfers.h"
#include "parallel/plan/shards.h"
#include "runtime/cpu/cpu.h"
#include "tests/parallel/network.h"
#include "train/optimizer/replica_shards.h"

namespace deeppipe {
namespace {

// Its embeddings and some of its matrices are several segments long, and others have a few
// elements.
ModelSpec SmallSpec() {
  proto::Config config;
  config.mutable_model()->set_encoder_layers(2);
  config.mutable_model()->set_decoder_layers(1);
  config.mutable_model()->set_hidden(20);
  config.mutable_model()->set_ffn(3400);
  config.mutable_model()->set_vocab_size(7000);
  return SpecOf(config, /*native_bf16=*/true);
}

TEST(Shards, AreAsEvenAsTheirCutsAllow) {
  const std::vector<int64_t> cuts = {10, 11, 12, 20, 23, 30};
  EXPECT_EQ(CutIntoShards(cuts, 1), (std::vector<int64_t>{10, 30}));
  EXPECT_EQ(CutIntoShards(cuts, 2), (std::vector<int64_t>{10, 20, 30}));
  EXPECT_EQ(LargestShard(cuts, 3), 10);
  EXPECT_EQ(CutIntoShards(cuts, 5), (std::vector<int64_t>{10, 12, 20, 23, 30, 30}));
  EXPECT_EQ(CutIntoShards(std::vector<int64_t>{7}, 2), (std::vector<int64_t>{7, 7, 7}));
}

TEST(Shards, OwnEverySegmentOnceAndEachMatrixWhole) {
  const TensorTable table = WholeTable(SmallSpec());
  const std::vector<Segment>& all = table.segments();
  for (const int replicas : {1, 2, 3, 7, 64}) {
    SCOPED_TRACE(replicas);
    Shard before;
    for (const Shard& shard : ShardsOf(table, {0, static_cast<int>(all.size())}, replicas)) {
      ASSERT_EQ(shard.segments.first, before.segments.end());
      ASSERT_EQ(shard.first, before.first + before.size);
      before = shard;
      for (const TensorInfo& tensor : table.tensors()) {
        const bool cut = tensor.first < shard.first && shard.first < tensor.first + tensor.size();
        EXPECT_TRUE(!cut || tensor.role == Role::kEmbeddings) << tensor.name;
      }
    }
    EXPECT_EQ(before.segments.end(), std::ssize(all));
    EXPECT_EQ(before.first + before.size, table.size());
  }
}

class OneReplica : public StageRunner {
 public:
  explicit OneReplica(Replica replica) : weights_(MakeWeights(replica, *backend_)) {
    std::mt19937 random(replica.index);
    // Sizes that differ widely make a sum depend on its order.
    const auto draw = [&] {
      return std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 20));
    };
    std::ranges::generate(gradients(), draw);
    weights_.Set(
        [&](const TensorInfo&, std::span<float> values) { std::ranges::generate(values, draw); });
  }

  const Weights& model() const { return weights_; }
  std::span<std::byte> weights() const {
    return weights_.parameters().WeightsAt(0, weights_.table().size());
  }
  std::span<float> gradients() {
    return {weights_.parameters().gradients(), static_cast<size_t>(weights_.table().size())};
  }

  // The pieces are so small that a shard takes many rounds.
  void Exchange(proto::Action::Payload payload, Network& network) {
    const auto [own, replicas] = weights_.replica();
    proto::Plan plan;
    plan.set_replicas(replicas);
    plan.set_piece_bytes(20'000);
    Actions& actions = *plan.add_ranks()->mutable_actions();
    for (const int stage : {2, 1, 0}) AddExchange(replicas, stage, payload, actions);
    const ReplicaShards shards(weights_, *backend_);
    ExecutorOptions options = {
        .replica = own, .parameter_memory = [&](auto& action) { return shards.MemoryOf(action); }};
    for (int replica = 0; replica < replicas; ++replica) options.replica_ranks.push_back(replica);
    Port port(network, own);
    Executor(plan, options, *backend_, port).Run(*this, {});
    if (payload == proto::Action::REPLICA_GRADIENT) shards.ClearSentGradients();
  }

 private:
  void Run(const Work& /*work*/) override {}

  static Weights MakeWeights(Replica replica, Backend& backend) {
    TensorTable table = WholeTable(SmallSpec());
    const auto segments = static_cast<int>(table.segments().size());
    return {std::move(table),
            {{0, {0, 3}}, {1, {3, 1}}, {2, {4, segments - 4}}},
            {.precision = DType::kBf16},
            replica,
            backend};
  }

  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1);
  Weights weights_;
};

class Replicas : public testing::TestWithParam<int> {
 protected:
  Replicas() {
    for (int index = 0; index < GetParam(); ++index) {
      OneReplica& replica = replicas_.emplace_back(Replica{index, GetParam()});
      first_weights_.emplace_back(replica.weights().begin(), replica.weights().end());
      first_gradients_.emplace_back(replica.gradients().begin(), replica.gradients().end());
    }
  }

  void Exchange(proto::Action::Payload payload) {
    Network network(GetParam(), /*late=*/GetParam() % 2 == 0);
    std::vector<std::future<void>> running;
    for (OneReplica& replica : replicas_) {
      running.push_back(
          std::async(std::launch::async, [&] { replica.Exchange(payload, network); }));
    }
    for (std::future<void>& one : running) one.get();
  }

  // Calls visit(owner, element) for every element of every shard.
  void ForEachOwned(FunctionRef<void(int, int64_t)> visit) const {
    for (int owner = 0; owner < GetParam(); ++owner) {
      for (const ParameterGroup& group : replicas_[owner].model().groups()) {
        const Shard& shard = group.own;
        for (int64_t at = shard.first; at < shard.first + shard.size; ++at) visit(owner, at);
      }
    }
  }

  std::deque<OneReplica> replicas_;
  std::vector<std::vector<std::byte>> first_weights_;
  std::vector<std::vector<float>> first_gradients_;
};

TEST_P(Replicas, AddGradientsInReplicaOrderAtTheOwnerAndTouchNoWeight) {
  Exchange(proto::Action::REPLICA_GRADIENT);
  std::vector<std::vector<float>> expected(GetParam(),
                                           std::vector<float>(first_gradients_[0].size()));
  ForEachOwned([&](int owner, int64_t at) {
    const int members = GetParam() % 8 == 0 ? 8 : GetParam();
    for (int first = 0; first < GetParam(); first += members) {
      float of_group = 0;
      for (int i = first; i < first + members; ++i) of_group += first_gradients_[i][at];
      expected[owner][at] += of_group;
    }
  });
  for (int index = 0; index < GetParam(); ++index) {
    EXPECT_TRUE(std::ranges::equal(replicas_[index].gradients(), expected[index])) << index;
    EXPECT_TRUE(std::ranges::equal(replicas_[index].weights(), first_weights_[index])) << index;
  }
}

TEST_P(Replicas, AllEndWithEachOwnersWeightsInTwoBytesAnElement) {
  Exchange(proto::Action::REPLICA_WEIGHTS);
  std::vector<std::byte> expected(2 * first_gradients_[0].size());
  ForEachOwned([&](int owner, int64_t at) {
    std::copy_n(&first_weights_[owner][2 * at], 2, &expected[2 * at]);
  });
  for (OneReplica& replica : replicas_)
    EXPECT_TRUE(std::ranges::equal(replica.weights(), expected));
}

INSTANTIATE_TEST_SUITE_P(, Replicas, testing::Values(1, 2, 3, 5, 24));

}  // namespace
}  // namespace deeppipe
