// Runs plans on threads, over a transport that is as unhelpful as the contract allows.
#include "parallel/executor.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <set>

#include "parallel/planner.h"
#include "parallel/schedule/schedules.h"
#include "runtime/cpu/cpu.h"
#include "tests/parallel/chains.h"

namespace deeppipe {
namespace {

using proto::Action;

// No send is buffered, and a rank moves one message at a time. A late network moves bytes only
// when every rank is blocked, so it reads a send's slot as late as can be; an early one moves them
// as soon as both ends are posted, so it overwrites a receive's slot as early as can be.
class Network {
 public:
  Network(int ranks, bool late) : queues_(ranks), late_(late), running_(ranks) {}

  void Post(int rank, const Transfer& transfer) {
    const std::lock_guard lock(mutex_);
    queues_[rank].push_back(transfer);
    while (!late_ && MoveOne()) continue;
  }

  // For the rank's transfer `id`, or for all of them if that is -1.
  void Wait(int rank, int id) {
    std::unique_lock lock(mutex_);
    while (std::ranges::any_of(queues_[rank], [&](auto& one) { return id < 0 || one.id == id; })) {
      if (deadlocked_) throw std::runtime_error("deadlock");
      const int moves = moves_;
      ++blocked_;
      Unblock();
      moved_.wait(lock, [&] { return moves_ != moves || deadlocked_; });
    }
  }

  void Leave() {
    const std::lock_guard lock(mutex_);
    if (--running_ > 0) Unblock();
  }

 private:
  void Unblock() {
    if (blocked_ < running_ || MoveOne()) return;
    deadlocked_ = true;
    moved_.notify_all();
  }

  bool MoveOne() {
    for (int rank = 0; rank < std::ssize(queues_); ++rank) {
      if (queues_[rank].empty() || !queues_[rank].front().send) continue;
      const Transfer send = queues_[rank].front();
      std::deque<Transfer>& other = queues_[send.peer];
      if (other.empty() || other.front().send || other.front().peer != rank) continue;
      EXPECT_EQ(send.data.size(), other.front().data.size());
      std::copy_n(send.data.begin(), std::min(send.data.size(), other.front().data.size()),
                  other.front().data.begin());
      queues_[rank].pop_front();
      other.pop_front();
      ++moves_;
      blocked_ = 0;
      moved_.notify_all();
      return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::condition_variable moved_;
  std::vector<std::deque<Transfer>> queues_;
  bool late_;
  int running_;
  int blocked_ = 0;
  int moves_ = 0;
  bool deadlocked_ = false;
};

class Port : public Transport {
 public:
  Port(Network& network, int rank) : network_(network), rank_(rank) {}
  ~Port() override { network_.Leave(); }
  void Reserve(int /*count*/) override {}
  void StartGroup(std::span<const Transfer> group) override {
    ASSERT_EQ(group.size(), 1);
    network_.Post(rank_, group.front());
  }
  void Await(int id) override { network_.Wait(rank_, id); }
  void Poll() override {}
  void Finish() override { network_.Wait(rank_, -1); }

 private:
  Network& network_;
  int rank_;
};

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
        executor.Run(stages, microbatches);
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
  for (const int ranks : {2, 2, 2, 3, 4, 4, 5}) {
    const int units = 3 * ranks + random.Below(20);
    const int microbatches = 1 + random.Below(3 * ranks);
    const int last = 1 + random.Below(microbatches);
    const Chain chain = RandomChain(units, random);
    const Machines machines = RandomMachines(ranks, random);
    const Result expected = Execute(chain, PlanTraining(chain, {}, {}, microbatches), last, false);
    ASSERT_EQ(std::ssize(expected.gradients), units);
    for (const char* keys :
         {"", "chunks: 3", "recompute: true", "schedule: 'gpipe'", "schedule: '1f1b'",
          "schedule: 'interleaved' chunks: 3", "schedule: 'zero_bubble'",
          "schedule: 'zero_bubble' chunks: 2", "schedule: 'zb_v'"}) {
      const proto::Plan plan = PlanTraining(chain, machines, Keys(keys), microbatches);
      for (const bool late : {false, true}) {
        EXPECT_EQ(Execute(chain, plan, last, late), expected)
            << fmt::format("{} ranks, {} micro-batches, {}", ranks, microbatches, keys);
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
