#include "data/piece_counts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/mixture.h"

namespace deeppipe {
namespace {

// The sample is read in blocks, so that a corpus on a slow disk costs few seeks.
constexpr int64_t kBlocks = 1024;
constexpr int64_t kBlockExamples = 256;
constexpr int64_t kBlockTokens = 16384;

// Without the tokens that have no loss.
const std::vector<int32_t>& ReadTarget(const Examples& examples, int64_t index, Example& scratch) {
  scratch.Clear();
  examples.AppendTo(index, scratch);
  for (const int32_t place : scratch.unscored) scratch.target[place] = -1;
  std::erase(scratch.target, -1);
  return scratch.target;
}

std::vector<double> CountSample(const Examples& training, int vocabulary) {
  std::vector<double> counts(vocabulary);
  Example scratch;
  for (int64_t block = 0; block < kBlocks; ++block) {
    const int64_t first = training.size() * block / kBlocks;
    const int64_t end = std::min(first + kBlockExamples, training.size() * (block + 1) / kBlocks);
    for (int64_t index = first, tokens = 0; index < end && tokens < kBlockTokens; ++index) {
      for (const int32_t piece : ReadTarget(training, index, scratch)) ++counts[piece];
      tokens += std::ssize(scratch.target) + std::ssize(scratch.unscored);
    }
  }
  return counts;
}

}  // namespace

PieceCounts::PieceCounts(const Examples& training, int vocabulary) : nll_(vocabulary) {
  std::vector<double> shares(vocabulary);
  double total = 0;
  for (const auto [examples, share] : SharesOf(training)) {
    const std::vector<double> counts = CountSample(*examples, vocabulary);
    const double own = std::max(1.0, std::accumulate(counts.begin(), counts.end(), 0.0));
    for (int piece = 0; piece < vocabulary; ++piece) shares[piece] += share * counts[piece] / own;
    total += own;
  }
  for (int piece = 0; piece < vocabulary; ++piece) {
    nll_[piece] = std::log((total + vocabulary) / (shares[piece] * total + 1));
    training_nll_ += nll_[piece] * shares[piece];
  }
}

double PieceCounts::Nll(const Examples& examples) const {
  double sum = 0;
  double pieces = 0;
  Example scratch;
  for (int64_t index = 0; index < examples.size(); ++index) {
    for (const int32_t piece : ReadTarget(examples, index, scratch)) {
      sum += nll_[piece];
      ++pieces;
    }
  }
  return sum / pieces;
}

}  // namespace deeppipe
