// Beam search against an exhaustive one, on made-up distributions.
#include "infer/beam_search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace deeppipe {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int kVocabulary = 4;  // Token 0 ends a sentence.
constexpr int kMaxTokens = 5;

std::vector<float> LogProbs(int seed, Tokens history) {
  history.push_back(seed);
  std::seed_seq sequence(history.begin(), history.end());
  std::mt19937 random(sequence);
  std::vector<float> values(kVocabulary);
  for (float& value : values) value = std::exp(1.5F * std::normal_distribution<float>()(random));
  const float sum = std::reduce(values.begin(), values.end());
  for (float& value : values) value = std::log(value / sum);
  return values;
}

// It reads each history from the slots, as the decoder's cache does.
Tokens Search(int seed, const SearchOptions& options) {
  BeamSearch search(options, kMaxTokens);
  std::map<int, Tokens> slots;
  while (!search.live().empty()) {
    std::vector<Tokens> tokens;
    std::vector<std::vector<float>> log_probs;
    for (const auto& each : search.live()) slots[each.slot] = slots[each.parent_slot];
    for (const auto& each : search.live()) {
      if (!each.tokens.empty()) slots[each.slot].push_back(each.tokens.back());
      EXPECT_EQ(slots[each.slot], each.tokens);
      EXPECT_LT(each.slot, options.beam);
      const std::vector<float> all = LogProbs(seed, each.tokens);
      Tokens& order = tokens.emplace_back(Tokens{0, 1, 2, 3});
      std::sort(order.begin() + 1, order.end(), [&](int a, int b) { return all[a] > all[b]; });
      order.resize(std::min(options.beam + 1, kVocabulary));
      log_probs.emplace_back();
      for (const int32_t token : order) log_probs.back().push_back(all[token]);
    }
    std::vector<BeamSearch::Choices> choices(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) choices[i] = {tokens[i], log_probs[i]};
    search.Advance(choices);
  }
  return search.result().best[0].tokens;
}

Tokens Exhaustive(int seed, double penalty) {
  std::vector<std::pair<double, Tokens>> open = {{}};
  std::map<double, Tokens> finished;
  while (!open.empty()) {
    const auto [log_prob, tokens] = open.back();
    open.pop_back();
    const std::vector<float> next = LogProbs(seed, tokens);
    finished[(log_prob + next[0]) / std::pow(tokens.size() + 1, penalty)] = tokens;
    for (int token = 1; token < kVocabulary && tokens.size() + 1 < kMaxTokens; ++token) {
      open.emplace_back(log_prob + next[token], tokens).second.push_back(token);
    }
  }
  return finished.rbegin()->second;
}

TEST(BeamSearch, WideEnoughEqualsAnExhaustiveSearch) {
  int beats_greedy = 0;
  for (int seed = 0; seed < 8; ++seed) {
    for (const double penalty : {0.0, 1.0}) {
      const Tokens best = Exhaustive(seed, penalty);
      EXPECT_EQ(Search(seed, {128, penalty}), best);
      beats_greedy += Search(seed, {1, penalty}) != best ? 1 : 0;
    }
  }
  EXPECT_GT(beats_greedy, 0);
}

TEST(BeamSearch, NeverEndsBeforeItHasText) {
  int empty = 0;
  for (int seed = 0; seed < 40; ++seed) {
    empty += Search(seed, {3, 0}).empty() ? 1 : 0;
    const Tokens found = Search(seed, {3, 0, [](int32_t token) { return token != 1; }});
    EXPECT_LT(std::ranges::count(found, 1), std::ssize(found)) << seed;
  }
  EXPECT_GT(empty, 0);
}

TEST(BeamSearch, UnlikelyEndsDoNotStopASureSentence) {
  constexpr size_t kLength = 12;
  const Tokens tokens = {0, 1, 2};
  const std::vector<float> going = {-8, -0.01F, -9};
  const std::vector<float> ending = {-0.01F, -8, -9};
  BeamSearch search({.beam = 2}, 100);
  while (!search.live().empty()) {
    const BeamSearch::Choices next = {tokens,
                                      search.live()[0].tokens.size() < kLength ? going : ending};
    search.Advance(std::vector(search.live().size(), next));
  }
  EXPECT_EQ(search.result().best[0].tokens, Tokens(kLength, 1));
  EXPECT_FALSE(search.result().best[0].cut);
}

TEST(BeamSearch, AShortSentenceThatWinsOnlyThroughTheLimitCountsAsCut) {
  const Tokens tokens = {0, 1, 2};
  const std::vector<float> early = {-3, -0.1F, -9};
  const std::vector<float> late = {-30, -0.1F, -9};
  BeamSearch search({.beam = 2}, 4);
  while (!search.live().empty()) {
    const BeamSearch::Choices next = {tokens, search.live()[0].tokens.size() < 2 ? early : late};
    search.Advance(std::vector(search.live().size(), next));
  }
  EXPECT_EQ(search.result().best[0].tokens, Tokens{1});
  EXPECT_TRUE(search.result().best[0].cut);
}

TEST(BeamSearch, OfOneTakesTheLikeliestTokenEachTime) {
  for (int seed = 0; seed < 20; ++seed) {
    Tokens greedy;
    while (greedy.size() + 1 < kMaxTokens) {
      const std::vector<float> next = LogProbs(seed, greedy);
      const auto token = static_cast<int32_t>(std::ranges::max_element(next) - next.begin());
      if (token == 0) break;
      greedy.push_back(token);
    }
    EXPECT_EQ(Search(seed, {.beam = 1}), greedy);
    EXPECT_LT(Search(seed, {.beam = 3}).size(), kMaxTokens);
  }
}

}  // namespace
}  // namespace deeppipe
