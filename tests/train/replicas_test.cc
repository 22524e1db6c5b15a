// How replicas share out the optimizer's work, and what they send one another for it.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "model/config.h"
#include "model/section.h"
#include "parallel/plan/parameter_transfers.h"
#include "runtime/cpu/cpu.h"
#include "train/optimizer/replica_shards.h"

namespace deeppipe {
namespace {

// Its embeddings are several segments long, and its layers have segments of a few elements.
ModelSpec SmallSpec() {
  proto::Config config;
  config.mutable_model()->set_encoder_layers(7);
  config.mutable_model()->set_decoder_layers(1);
  config.mutable_model()->set_hidden(20);
  config.mutable_model()->set_ffn(9);
  config.mutable_model()->set_vocab_size(7000);
  return SpecOf(config, /*native_bf16=*/true);
}

TEST(Shards, OwnEverySegmentOnceAndAreEvenWithinASegment) {
  const TensorTable table = WholeTable(SmallSpec());
  const std::vector<Segment>& all = table.segments();
  for (const Range group : {Range{0, static_cast<int>(all.size())}, {3, 40}, {5, 1}, {5, 0}}) {
    for (const int replicas : {1, 2, 3, 7, 64}) {
      SCOPED_TRACE(testing::Message() << group.count << " segments, " << replicas << " replicas");
      const auto own = std::span(all).subspan(group.first, group.count);
      const int64_t whole = own.empty() ? 0 : own.back().first + own.back().size - own[0].first;
      const int64_t largest = own.empty() ? 0 : std::ranges::max(own, {}, &Segment::size).size;
      int next = group.first;
      for (int replica = 0; replica < replicas; ++replica) {
        const Shard shard = ShardOf(table, group, {replica, replicas});
        ASSERT_EQ(shard.segments.first, next);
        next = shard.segments.end();
        EXPECT_LE(shard.size, CeilDiv(whole, replicas) + largest);
        if (shard.segments.count == 0) {
          EXPECT_EQ(shard.size, 0);
          continue;
        }
        EXPECT_EQ(shard.first, all[shard.segments.first].first);
        EXPECT_EQ(shard.first + shard.size, all[next - 1].first + all[next - 1].size);
      }
      EXPECT_EQ(next, group.end());
    }
  }
}

class OneReplica {
 public:
  explicit OneReplica(Replica replica) : shards_(weights_, replica, *backend_) {
    std::mt19937 random(replica.index);
    // Sizes that differ widely make a sum depend on its order.
    const auto draw = [&] {
      return std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 20));
    };
    for (const Segment& segment : weights_.table().segments()) {
      std::ranges::generate(gradients().subspan(segment.first, segment.size), draw);
      std::ranges::generate(weights().subspan(segment.first, segment.size), draw);
    }
  }

  ReplicaShards& shards() { return shards_; }
  const Weights& model() const { return weights_; }
  std::span<float> weights() { return {weights_.parameters().weights(), size()}; }
  std::span<float> gradients() { return {weights_.parameters().gradients(), size()}; }

 private:
  static Weights MakeWeights(Backend& backend) {
    TensorTable table = WholeTable(SmallSpec());
    const auto segments = static_cast<int>(table.segments().size());
    return {std::move(table),
            {{0, {0, 3}}, {1, {3, 1}}, {2, {4, segments - 4}}},
            {.precision = DType::kBf16},
            backend};
  }
  size_t size() const { return weights_.table().size(); }

  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1);
  Weights weights_ = MakeWeights(*backend_);
  ReplicaShards shards_;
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

  // Carries out the plan's transfers, in which each round's receive follows its send.
  void Exchange(proto::Action::Payload payload) {
    Actions actions;
    for (const int stage : {2, 1, 0}) AddExchange(GetParam(), stage, payload, actions);
    for (int sender = 0; sender < GetParam(); ++sender) {
      for (int i = 0; i < actions.size(); i += 2) {
        OneReplica& receiver = replicas_[(sender + actions[i].replica_offset()) % GetParam()];
        const std::span<std::byte> from = replicas_[sender].shards().MemoryOf(actions[i]);
        const std::span<std::byte> to = receiver.shards().MemoryOf(actions[i + 1]);
        ASSERT_EQ(from.size(), to.size());
        std::ranges::copy(from, to.begin());
      }
    }
  }

  // Calls visit(owner, element) for every element of every shard.
  void ForEachOwned(FunctionRef<void(int, int64_t)> visit) const {
    const Weights& model = replicas_[0].model();
    for (const ParameterGroup& group : model.groups()) {
      for (int owner = 0; owner < GetParam(); ++owner) {
        const Shard shard = ShardOf(model.table(), group.segments, {owner, GetParam()});
        for (int64_t at = shard.first; at < shard.first + shard.size; ++at) visit(owner, at);
      }
    }
  }

  std::deque<OneReplica> replicas_;
  std::vector<std::vector<float>> first_weights_;
  std::vector<std::vector<float>> first_gradients_;
};

TEST_P(Replicas, AddGradientsInReplicaOrderAtTheOwnerAndTouchNoWeight) {
  Exchange(proto::Action::REPLICA_GRADIENT);
  for (OneReplica& replica : replicas_) replica.shards().SumGradients();
  std::vector<std::vector<float>> expected(GetParam(),
                                           std::vector<float>(first_weights_[0].size()));
  ForEachOwned([&](int owner, int64_t at) {
    for (const std::vector<float>& gradients : first_gradients_)
      expected[owner][at] += gradients[at];
  });
  for (int index = 0; index < GetParam(); ++index) {
    EXPECT_TRUE(std::ranges::equal(replicas_[index].gradients(), expected[index])) << index;
    EXPECT_TRUE(std::ranges::equal(replicas_[index].weights(), first_weights_[index])) << index;
  }
}

TEST_P(Replicas, AllEndWithEachOwnersWeights) {
  Exchange(proto::Action::REPLICA_WEIGHTS);
  std::vector<float> expected(first_weights_[0].size());
  ForEachOwned([&](int owner, int64_t at) { expected[at] = first_weights_[owner][at]; });
  for (OneReplica& replica : replicas_)
    EXPECT_TRUE(std::ranges::equal(replica.weights(), expected));
}

INSTANTIATE_TEST_SUITE_P(, Replicas, testing::Values(1, 2, 3, 5));

}  // namespace

}  // namespace deeppipe
