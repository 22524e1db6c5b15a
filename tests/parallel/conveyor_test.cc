// Runs every rank's conveyor in turn, and moves their messages only when all have ended the turn.
#include "parallel/conveyor.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <memory>
#include <numeric>

#include "runtime/cpu/cpu.h"

namespace deeppipe {
namespace {

// Each stage appends its number to the digits that it receives.
class Rank : public Transport, public StageRunner {
 public:
  Rank(const proto::Plan& plan, Conveyor::Options options)
      : conveyor(plan, std::move(options), *backend, *this) {}

  void Reserve(int /*count*/) override {}
  void StartGroup(std::span<const Transfer> group) override {
    EXPECT_TRUE(posted.empty()) << "a turn has one group";
    posted.assign(group.begin(), group.end());
  }
  void StartSum(int /*id*/, const AddInOrderArgs& /*sum*/) override {}
  void Await(int /*id*/) override {}
  void Poll() override {}
  void Finish() override {}

  void Run(const Work& work) override {
    const auto digits = [](std::span<std::byte> bytes) -> int64_t& {
      return *reinterpret_cast<int64_t*>(bytes.data());
    };
    last = (work.stage == 0 ? work.microbatch + 1 : digits(work.input)) * 10 + work.stage;
    if (!work.output.empty()) digits(work.output) = last;
    if (work.output.empty()) results.push_back(last);
    ++runs;
  }

  std::unique_ptr<Backend> backend = MakeCpuBackend(1);
  Conveyor conveyor;
  std::vector<Transfer> posted;
  std::vector<int64_t> results;
  int64_t last = 0;
  int runs = 0;
};

class Pipeline {
 public:
  Pipeline(const std::vector<int>& owners, int microbatches) {
    for (const int owner : owners) {
      if (!plan_.stages().empty()) plan_.mutable_stages()->rbegin()->set_boundary_bytes(8);
      plan_.add_stages()->set_rank(owner);
    }
    std::vector<int> world(std::ranges::max(owners) + 1);
    std::iota(world.begin(), world.end(), 0);
    for (const int rank : world) {
      ranks.push_back(std::make_unique<Rank>(plan_, Conveyor::Options{rank, world, microbatches}));
    }
    for (int i = 0; i < microbatches; ++i) Add(i);
  }

  // A micro-batch that leaves the last stage starts again.
  void Turn() {
    std::optional<int> done;
    for (const auto& rank : ranks) done = rank->conveyor.Turn(*rank);
    for (int from = 0; from < std::ssize(ranks); ++from) {
      for (const Transfer& send : std::vector(ranks[from]->posted)) {
        if (!send.send) continue;
        std::vector<Transfer>& other = ranks[send.peer]->posted;
        const auto match = std::ranges::find_if(
            other, [&](const Transfer& one) { return !one.send && one.peer == from; });
        ASSERT_NE(match, other.end());
        std::ranges::copy(send.data, match->data.begin());
        other.erase(match);
      }
      std::erase_if(ranks[from]->posted, [](const Transfer& one) { return one.send; });
    }
    if (done) Add(*done);
  }

  std::vector<std::unique_ptr<Rank>> ranks;

 private:
  void Add(int microbatch) {
    for (const auto& rank : ranks) rank->conveyor.Add(microbatch);
  }

  proto::Plan plan_;
};

TEST(ConveyorTest, EachPassRunsEveryStageInOrderWhereverTheStagesLie) {
  for (const std::vector<int>& owners :
       {std::vector{0, 1, 2, 3}, {0, 1, 0, 1}, {0, 1, 1, 0}, {0, 0, 0, 0}}) {
    Pipeline pipeline(owners, 3);
    for (int turn = 0; turn < 9; ++turn) pipeline.Turn();
    EXPECT_THAT(pipeline.ranks[owners.back()]->results,
                testing::ElementsAre(10123, 20123, 30123, 10123, 20123));
  }
}

TEST(ConveyorTest, OnceFullNoRankMissesATurn) {
  Pipeline pipeline({0, 1, 2}, 3);
  for (int turn = 0; turn < 20; ++turn) pipeline.Turn();
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(pipeline.ranks[rank]->runs, 20 - rank);
}

}  // namespace
}  // namespace deeppipe
