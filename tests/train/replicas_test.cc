// How replicas share out the optimizer's work, and what they send one another for it.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "model/section.h"
#include "runtime/cpu/cpu.h"
#include "train/optimizer/replica_exchange.h"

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
  return ModelSpec::From(config, /*native_bf16=*/true);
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

// Ranks that are threads. Like NCCL's one stream, each moves only its oldest transfer, and only
// when the peer's oldest is the other end of it. So an order that could deadlock does.
class Wires {
 public:
  explicit Wires(int ranks) : queues_(ranks) {}

  void Start(int rank, const Transfer& transfer) {
    const std::lock_guard lock(mutex_);
    queues_[rank].push_back(transfer);
    while (MoveOne()) continue;
    changed_.notify_all();
  }

  void Await(int rank, int id) {
    std::unique_lock lock(mutex_);
    const auto ended = [&] { return std::ranges::count(queues_[rank], id, &Transfer::id) == 0; };
    EXPECT_TRUE(changed_.wait_for(lock, std::chrono::seconds(10), ended)) << "deadlock";
  }

 private:
  bool MoveOne() {
    for (int rank = 0; rank < std::ssize(queues_); ++rank) {
      if (queues_[rank].empty() || !queues_[rank].front().send) continue;
      const Transfer send = queues_[rank].front();
      std::deque<Transfer>& other = queues_[send.peer];
      if (other.empty() || other.front().send || other.front().peer != rank) continue;
      EXPECT_EQ(send.data.size(), other.front().data.size());
      std::ranges::copy(send.data, other.front().data.begin());
      queues_[rank].pop_front();
      other.pop_front();
      return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<Transfer>> queues_;
};

class OneReplica final : private Transport {
 public:
  OneReplica(Wires& wires, Replica replica) : wires_(wires), replica_(replica) {
    RankPlace place = {.replica = replica};
    for (int rank = 0; rank < replica.count; ++rank) place.world_ranks.push_back(rank);
    exchange_.emplace(weights_, place, 0, *backend_, static_cast<Transport&>(*this));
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

  ReplicaExchange& exchange() { return *exchange_; }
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

  void Reserve(int /*count*/) override {}
  void Start(const Transfer& transfer) override { wires_.Start(replica_.index, transfer); }
  void Await(int id) override { wires_.Await(replica_.index, id); }
  void Poll() override {}
  void Finish() override {}

  Wires& wires_;
  Replica replica_;
  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1);
  Weights weights_ = MakeWeights(*backend_);
  std::optional<ReplicaExchange> exchange_;
};

class Replicas : public testing::TestWithParam<int> {
 protected:
  Replicas() {
    for (int index = 0; index < GetParam(); ++index) {
      OneReplica& replica = replicas_.emplace_back(wires_, Replica{index, GetParam()});
      first_weights_.emplace_back(replica.weights().begin(), replica.weights().end());
      first_gradients_.emplace_back(replica.gradients().begin(), replica.gradients().end());
    }
  }

  void OnAll(FunctionRef<void(ReplicaExchange&)> action) {
    std::vector<std::jthread> threads;
    for (OneReplica& replica : replicas_) threads.emplace_back([&] { action(replica.exchange()); });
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

  Wires wires_{GetParam()};
  std::deque<OneReplica> replicas_;
  std::vector<std::vector<float>> first_weights_;
  std::vector<std::vector<float>> first_gradients_;
};

TEST_P(Replicas, AddGradientsInReplicaOrderAtTheOwnerAndTouchNoWeight) {
  OnAll([](ReplicaExchange& exchange) {
    for (const int group : {2, 1, 0}) exchange.StartGradients(group);
    exchange.SumGradients();
  });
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
  OnAll([](ReplicaExchange& exchange) { exchange.ShareWeights(); });
  std::vector<float> expected(first_weights_[0].size());
  ForEachOwned([&](int owner, int64_t at) { expected[at] = first_weights_[owner][at]; });
  for (OneReplica& replica : replicas_)
    EXPECT_TRUE(std::ranges::equal(replica.weights(), expected));
}

INSTANTIATE_TEST_SUITE_P(, Replicas, testing::Values(1, 2, 3, 5));

}  // namespace

}  // namespace deeppipe
