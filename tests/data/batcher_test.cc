// The order of the data, and how it is packed into steps.
#include <gmock/gmock.h>
#include <malloc.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <vector>

#include "data/batching/pair_batcher.h"
#include "data/batching/shuffle.h"
#include "data/corpus.h"
#include "data/stored_examples.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

using ::testing::ElementsAre;
using Step = std::vector<std::vector<int64_t>>;

// Every token of a pair is the pair's index.
StoredExamples OfLengths(const std::vector<ExampleLengths>& lengths) {
  StoredExamples examples;
  for (const auto [source, target] : lengths) {
    const auto id = static_cast<int32_t>(examples.size());
    examples.Add({.source = std::vector(source, id), .target = std::vector(target, id)});
  }
  return examples;
}

StoredExamples Sentences(int count) {
  const Corpus corpus = SyntheticCorpus(100, /*parallel=*/true, 256);
  std::vector<ExampleLengths> lengths;
  for (int i = 0; i < count; ++i) lengths.push_back(corpus.train->Lengths(i));
  return OfLengths(lengths);
}

// Also checks that the step has its shape, and that its tokens are those of its pairs.
Step Indices(std::span<const Microbatch> step, BatchShape shape) {
  EXPECT_LE(std::ssize(step), shape.microbatches);
  Step indices;
  for (const Microbatch& microbatch : step) {
    Example expected;
    std::vector<int64_t>& ids = indices.emplace_back();
    for (size_t i = 0; i < microbatch.lengths.size(); ++i) {
      const int32_t id = microbatch.tokens.target.at(expected.target.size());
      ids.push_back(id);
      expected.source.insert(expected.source.end(), microbatch.lengths[i].source, id);
      expected.target.insert(expected.target.end(), microbatch.lengths[i].target, id);
    }
    EXPECT_EQ(microbatch.tokens.source, expected.source);
    EXPECT_EQ(microbatch.tokens.target, expected.target);
    EXPECT_LE(std::ssize(expected.source), shape.tokens);
    EXPECT_LE(std::ssize(expected.target), shape.tokens);
    EXPECT_FALSE(ids.empty());
  }
  return indices;
}

void Collect(const Step& step, std::multiset<int64_t>& seen) {
  for (const auto& microbatch : step) seen.insert(microbatch.begin(), microbatch.end());
}

std::multiset<int64_t> ThoseThatFit(const Examples& examples, int tokens) {
  std::multiset<int64_t> fitting;
  for (int64_t i = 0; i < examples.size(); ++i) {
    if (Fits(examples.Lengths(i), tokens)) fitting.insert(i);
  }
  return fitting;
}

TEST(Shuffle, IsABijectionForEverySize) {
  for (int size = 1; size < 140; ++size) {
    std::set<int64_t> values;
    for (int i = 0; i < size; ++i) values.insert(Shuffle(size, size)(i));
    EXPECT_EQ(std::ssize(values), size);
    EXPECT_LT(*values.rbegin(), size);
  }
}

TEST(Shuffle, KeepsTheOrderThatCheckpointsRelyOn) {
  const Shuffle order(1000, 7);
  EXPECT_THAT((std::vector{order(0), order(1), order(2), order(999)}),
              ElementsAre(356, 802, 94, 436));
}

TEST(Batcher, SeesEachPairThatFitsOnceAnEpochAndCountsTheSteps) {
  const StoredExamples examples = Sentences(700);
  for (const BatchShape shape : {BatchShape{16, 3}, {64, 1}, {256, 8}, {4096, 2}}) {
    PairBatcher batcher(examples, shape, 1, {});
    const auto fitting = ThoseThatFit(examples, shape.tokens);
    EXPECT_EQ(batcher.skipped(), examples.size() - std::ssize(fitting));
    int64_t steps_left = batcher.StepsUntil(3);
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::multiset<int64_t> seen;
      for (; batcher.cursor().epoch == epoch; --steps_left) {
        const Step step = Indices(batcher.Next(), shape);
        if (batcher.StepsUntil(epoch + 1) > 1) {
          EXPECT_EQ(std::ssize(step), shape.microbatches);
        }
        Collect(step, seen);
      }
      EXPECT_EQ(seen, fitting);
    }
    EXPECT_EQ(steps_left, 0);
  }
}

TEST(Batcher, EndsNoEpochInATinyStep) {
  const BatchShape shape = {64, 4};
  for (int pairs = 20; pairs < 80; ++pairs) {
    const StoredExamples examples = OfLengths(std::vector<ExampleLengths>(pairs, {16, 12}));
    PairBatcher batcher(examples, shape, 1, {});
    while (batcher.cursor().epoch == 0) {
      std::multiset<int64_t> seen;
      Collect(Indices(batcher.Next(), shape), seen);
      EXPECT_GE(seen.size(), 8U) << "where a full step has 16, of " << pairs;
    }
  }
}

TEST(Batcher, OrderChangesWithTheSeedAndTheEpoch) {
  const StoredExamples examples = Sentences(300);
  const BatchShape shape{64, 2};
  const auto first = [&](uint64_t seed, int64_t epoch) {
    return Indices(PairBatcher(examples, shape, seed, {.epoch = epoch}).Next(), shape);
  };
  EXPECT_NE(first(1, 0), first(2, 0));
  EXPECT_NE(first(1, 0), first(1, 1));
  EXPECT_NE(first(1, 1), first(2, 0));
}

TEST(Batcher, ResumesExactlyFromEveryCursor) {
  const StoredExamples examples = Sentences(300);
  const BatchShape shape{20, 4};
  PairBatcher unbroken(examples, shape, 5, {});
  while (unbroken.cursor().epoch < 2) {
    PairBatcher resumed(examples, shape, 5, unbroken.cursor());
    ASSERT_EQ(resumed.StepsUntil(2), unbroken.StepsUntil(2));
    ASSERT_EQ(Indices(resumed.Next(), shape), Indices(unbroken.Next(), shape));
  }
}

TEST(Batcher, AResumeWithAnotherShapeFinishesTheSameEpoch) {
  const StoredExamples examples = Sentences(500);
  for (const BatchShape shape : {BatchShape{64, 5}, {8192, 2}}) {
    std::multiset<int64_t> seen;
    PairBatcher before(examples, {128, 3}, 1, {});
    Collect(Indices(before.Next(), {128, 3}), seen);
    PairBatcher after(examples, shape, 1, before.cursor());
    while (after.cursor().epoch == 0) Collect(Indices(after.Next(), shape), seen);
    EXPECT_EQ(seen, ThoseThatFit(examples, 64));
  }
}

TEST(Batcher, ACorpusThatOnlyJustFitsIsSeenWholeAtEveryStep) {
  uint64_t draws = 0;
  const auto below = [&draws](int n) { return static_cast<int>(MixWords(9, draws++) % n); };
  for (int trial = 0; trial < 40; ++trial) {
    // Full micro-batches are cut into pairs, so a packing exists, and has no token to spare.
    const BatchShape shape{.tokens = 32 << below(3), .microbatches = 1 + below(6)};
    std::vector<ExampleLengths> lengths;
    for (int i = 0; i < shape.microbatches; ++i) {
      ExampleLengths left{shape.tokens, shape.tokens};
      while (std::min(left.source, left.target) > 20) {
        lengths.push_back({.source = 6 + below(12), .target = 6 + below(12)});
        left = {left.source - lengths.back().source, left.target - lengths.back().target};
      }
      lengths.push_back(left);
    }
    for (int i = 1; i < std::ssize(lengths); ++i) std::swap(lengths[i], lengths[below(i + 1)]);
    const StoredExamples examples = OfLengths(lengths);
    PairBatcher batcher(examples, shape, trial, {});
    EXPECT_EQ(batcher.StepsUntil(7), 7);
    for (int step = 1; step <= 2; ++step) {
      std::multiset<int64_t> seen;
      Collect(Indices(batcher.Next(), shape), seen);
      EXPECT_EQ(seen, ThoseThatFit(examples, shape.tokens)) << "trial " << trial;
      EXPECT_EQ(batcher.cursor().epoch, step);
    }
  }
}

TEST(Batcher, FillsSyntheticStepsNearlyFullAndKeepsItsMemory) {
  for (const bool parallel : {true, false}) {
    const Corpus corpus = SyntheticCorpus(50, parallel, 256);
    PairBatcher batcher(*corpus.train, {256, 8}, 1, {.position = 50'000'000});
    const size_t allocated = mallinfo2().uordblks;
    int64_t tokens = 0;
    for (int step = 0; step < 200; ++step) {
      for (const Microbatch& microbatch : batcher.Next()) {
        tokens += std::ssize(microbatch.tokens.target);
        ASSERT_EQ(microbatch.tokens.source.empty(), !parallel);
        ASSERT_LT(std::ranges::max(microbatch.tokens.target), 50);
      }
    }
    EXPECT_EQ(mallinfo2().uordblks, allocated);
    EXPECT_GT(static_cast<double>(tokens) / (200 * 8 * 256), 0.98);
  }
}

TEST(Batcher, RefusesACorpusInWhichNothingFits) {
  const StoredExamples examples = OfLengths({{9, 2}, {2, 9}});
  EXPECT_THROW(PairBatcher(examples, {8, 2}, 1, {}), UserError);
}

TEST(OrderedBatcher, MakesOnePassInOrderWithoutLongPairs) {
  const StoredExamples examples = OfLengths({{3, 3}, {9, 1}, {5, 2}, {1, 6}, {4, 4}, {1, 9}});
  const BatchShape shape{8, 2};
  OrderedBatcher batcher(examples, shape);
  EXPECT_EQ(Indices(batcher.Next(), shape), (Step{{0, 2}, {3}}));
  EXPECT_EQ(Indices(batcher.Next(), shape), (Step{{4}}));
  EXPECT_TRUE(batcher.Next().empty());
}

}  // namespace
}  // namespace deeppipe
