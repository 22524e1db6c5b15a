// What a model's loss is judged against: piece counts, and the wrong sources.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "data/piece_counts.h"
#include "data/stored_examples.h"
#include "data/wrong_sources.h"

namespace deeppipe {
namespace {

TEST(PieceCounts, CountsTargetsAloneAndStartsEachPieceFromOne) {
  StoredExamples training;
  training.Add({.source = {3, 3, 3}, .target = {0, 0, 1}});
  training.Add({.source = {3}, .target = {0}});
  const PieceCounts counts(training, 4);
  EXPECT_NEAR(counts.training_nll(), (3 * std::log(2.0) + std::log(4.0)) / 4, 1e-12);

  StoredExamples valid;
  valid.Add({.target = {1, 3}});
  EXPECT_NEAR(counts.Nll(valid), (std::log(4.0) + std::log(8.0)) / 2, 1e-12);
}

TEST(PieceCounts, SamplesAllPartsOfALargeCorpus) {
  constexpr int kExamples = 600'000;
  StoredExamples training;
  for (int i = 0; i < kExamples; ++i) training.Add({.target = {i / (kExamples / 4)}});
  EXPECT_NEAR(PieceCounts(training, 4).training_nll(), std::log(4.0), 1e-4);
}

TEST(WrongSources, GivesEachTargetAnotherSourceAndUsesEachOnce) {
  for (int count = 2; count < 40; ++count) {
    StoredExamples examples;
    for (int i = 0; i < count; ++i) {
      examples.Add({.source = std::vector<int32_t>(1 + i % 3, i), .target = {i}});
    }
    const WrongSources exchanged(examples);
    ASSERT_EQ(exchanged.size(), count);
    std::set<int> sources;
    for (int i = 0; i < count; ++i) {
      Example pair = {.source = {-2}, .target = {-2}};
      exchanged.AppendTo(i, pair);
      const int source = pair.source.back();
      EXPECT_EQ(pair.target, (std::vector<int32_t>{-2, i}));
      EXPECT_NE(source, i);
      EXPECT_EQ(std::ssize(pair.source), 2 + source % 3);
      EXPECT_EQ(exchanged.Lengths(i).source, 1 + source % 3);
      sources.insert(source);
    }
    EXPECT_EQ(std::ssize(sources), count);
  }
}

TEST(WrongSources, OnePairHasNoOther) {
  StoredExamples examples;
  examples.Add({.source = {1}, .target = {1}});
  EXPECT_EQ(WrongSources(examples).size(), 0);
}

}  // namespace
}  // namespace deeppipe
