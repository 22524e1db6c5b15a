// Runs plans on threads, over a transport that is as unhelpful as the contract allows.
#include "parallel/executor.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <bit>
#include <chrono>
#include <future>
#include <set>

#include "parallel/planner.h"
#include "parallel/schedule/schedules.h"
#include "runtime/cpu/cpu.h"
#include "tests/parallel/chains.h"
#include "tests/parallel/network.h"

namespace deeppipe {
namespace {

using proto::Action;

// Each unit hashes its input, so any wrong, stale, poisoned or reordered word changes the result.
class HashingStages : public StageRunner {
 public:
  HashingStages(const Chain& chain, const proto::Plan& plan) : chain_(chain) {
    for (const proto::Stage& stage : plan.stages())
      firsts_.push_back(firsts_.back() + stage.chain_units());
  }

  void Run(const Work& work) override {
    const int first = firsts_[work.stage];
    const int count = firsts_[work.stage + 1] - first;
    const std::span<uint64_t> kept = Words(work.activations);
    uint64_t flow = work.microbatch;
    if (!work.input.empty()) flow = Words(work.input).back();
    for (int i = 0; i < count && work.kind == Action::F; ++i) {
      // It also takes in what the earlier micro-batches of its run have kept.
      for (const intptr_t slot : work.run_slots.first(work.microbatch % chain_.run_length)) {
        flow = Mix(flow, std::bit_cast<const uint64_t*>(slot)[i]);
      }
      kept[i] = flow;
      flow = Mix(flow, first + i);
    }
    for (int i = count - 1; i >= 0 && work.kind != Action::F; --i) {
      if (work.kind != Action::W) flow = Mix(flow, kept[i]);
      if (work.kind == Action::B) {
        Words(work.gradients)[i] = flow;
        continue;
      }
      uint64_t& sum = gradients[first + i];
      sum = Mix(Mix(sum, kept[i]), work.kind == Action::W ? Words(work.gradients)[i] : flow);
      const auto before = std::span(chain_.units).first(first + i);
      if (chain_.units[first + i].uses_tied)
        tied[std::ranges::count(before, true, &Unit::uses_tied)] = sum;
    }
    std::ranges::fill(Words(work.output), flow);
  }

  std::span<std::byte> MemoryOf(const Action& transfer) {
    const bool gradient = transfer.payload() == Action::TIED_GRADIENT;
    return std::as_writable_bytes(std::span(gradient ? &tied[transfer.tied_use()] : &weight, 1));
  }

  // The tied parameter's owner derives it from every use's gradient.
  void Update() {
    for (const auto& [use, gradient] : tied) weight = Mix(weight, gradient);
  }

  uint64_t weight = 0;
  std::map<int, uint64_t> gradients;  // By unit.
  std::map<int, uint64_t> tied;       // By use.

 private:
  static uint64_t Mix(uint64_t a, uint64_t b) { return (a ^ a >> 29) * 0x9e3779b97f4a7c15 + b + 1; }
  static std::span<uint64_t> Words(std::span<std::byte> bytes) {
    return {reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof(uint64_t)};
  }

  const Chain& chain_;
  std::vector<int> firsts_ = {0};
};

struct Result {
  std::map<int, uint64_t> gradients;
  std::set<uint64_t> tied;  // The distinct copies.
  bool operator==(const Result&) const = default;
};

// Two steps, the second with only `last_microbatches`.
Result Execute(const Chain& chain, const proto::Plan& plan, int last_microbatches, bool late) {
  Network network(plan.ranks_size(), late);
  std::vector<std::future<HashingStages>> ranks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      Port port(network, rank);
      const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
      HashingStages stages(chain, plan);
      const auto memory = [&](const Action& transfer) { return stages.MemoryOf(transfer); };
      Executor executor(plan, {.rank = rank, .poison_slots = true, .parameter_memory = memory},
                        *backend, port);
      executor.WarmLinks();
      for (const int microbatches : {plan.microbatches(), last_microbatches}) {
        std::vector<bool> present(plan.microbatches());
        std::fill_n(present.begin(), microbatches, true);
        executor.Run(stages, present);
        if (rank == plan.stages().rbegin()->rank()) stages.Update();
        executor.Run(Phase::kAfterUpdate);
        port.Finish();
      }
      return stages;
    }));
  }
  Result result;
  for (auto& rank : ranks) {
    HashingStages stages = rank.get();
    result.gradients.merge(stages.gradients);
    EXPECT_THAT(stages.gradients, testing::IsEmpty()) << "two ranks own one unit";
    if (!stages.tied.empty()) result.tied.insert(stages.weight);
  }
  return result;
}

TEST(Executor, EveryScheduleGivesOneRanksGradientsOverUnbufferedLinks) {
  SearchRandom random;
  for (const int ranks : {2, 2, 2, 2, 3, 3, 4, 4, 5, 5}) {
    const int units = 3 * ranks + random.Below(20);
    const int run_length = std::max(1, random.Below(6));
    const int microbatches = run_length * (1 + random.Below(3 * ranks) / run_length);
    const int last = 1 + random.Below(microbatches);
    const Chain chain = InRuns(RandomChain(units, random), run_length);
    const Machines machines = RandomMachines(ranks, random);
    const Result expected = Execute(chain, PlanTraining(chain, {}, {}, microbatches), last, false);
    ASSERT_EQ(std::ssize(expected.gradients), units);
    for (const char* keys :
         {"", "chunks: 3", "recompute: true", "schedule: 'gpipe'", "schedule: '1f1b'",
          "schedule: 'interleaved' chunks: 3", "schedule: 'zero_bubble'",
          "schedule: 'zero_bubble' chunks: 2", "schedule: 'zb_v'"}) {
      const proto::Plan plan = PlanTraining(chain, machines, Keys(keys), microbatches);
      for (const bool late : {false, true}) {
        EXPECT_EQ(Execute(chain, plan, last, late), expected) << fmt::format(
            "{} ranks, {} micro-batches in runs of {}, {}", ranks, microbatches, run_length, keys);
      }
    }
  }
}

TEST(Executor, ASlotThatIsFreedTooSoonSpoilsTheResult) {
  SearchRandom random;
  const Chain chain = RandomChain(6, random);
  proto::Plan plan = PlanTraining(chain, {.ranks = 2}, Keys("schedule: 'gpipe'"), 3);
  const Result expected = Execute(chain, plan, 3, true);
  for (Action& action : *plan.mutable_ranks(0)->mutable_actions()) {
    if (action.activation_slot() >= 0) action.set_activation_slot(0);
  }
  EXPECT_NE(Execute(chain, plan, 3, true), expected);
}

}  // namespace
}  // namespace deeppipe
