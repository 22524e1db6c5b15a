#include "data/mixture.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/documents/windows.h"

namespace deeppipe {
namespace {

double TokensOf(const Examples& examples) {
  constexpr int64_t kSample = 4096;
  if (const auto* windows = dynamic_cast<const Windows*>(&examples))
    return static_cast<double>(windows->scored_tokens());
  const int64_t count = std::min(kSample, examples.size());
  const Shuffle order(examples.size(), /*key=*/0);
  double tokens = 0;
  for (int64_t place = 0; place < count; ++place) tokens += examples.Lengths(order(place)).target;
  return tokens * static_cast<double>(examples.size()) / static_cast<double>(count);
}

}  // namespace

void JoinedExamples::Join(std::unique_ptr<Examples> examples) {
  starts_.push_back(size() + examples->size());
  longest_ = std::max(longest_, examples->LengthBound());
  joined_.push_back(std::move(examples));
}

size_t JoinedExamples::OwnerOf(int64_t index) const {
  return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
}

ExampleLengths JoinedExamples::Lengths(int64_t index) const {
  const size_t owner = OwnerOf(index);
  return joined_[owner]->Lengths(index - starts_[owner]);
}

void JoinedExamples::AppendTo(int64_t index, Example& example) const {
  const size_t owner = OwnerOf(index);
  joined_[owner]->AppendTo(index - starts_[owner], example);
}

void Mixture::Add(std::unique_ptr<Examples> examples, std::string name, uint64_t fingerprint) {
  parts_.push_back({examples.get(), std::move(name), fingerprint, TokensOf(*examples)});
  Join(std::move(examples));
  SetWeights({});
}

// The sum is taken in rising order, so that the order of the corpora changes no share.
void Mixture::SetWeights(std::span<const double> weights) {
  std::vector<double> rising(parts_.size());
  for (size_t i = 0; i < parts_.size(); ++i) {
    rising[i] = parts_[i].share = weights.empty() ? parts_[i].tokens : weights[i];
  }
  std::ranges::sort(rising);
  const double sum = std::accumulate(rising.begin(), rising.end(), 0.0);
  for (Part& part : parts_) part.share /= sum;
}

std::vector<SharedExamples> SharesOf(const Examples& examples) {
  const auto* mixture = dynamic_cast<const Mixture*>(&examples);
  if (mixture == nullptr) return {{&examples, 1}};
  std::vector<SharedExamples> shares;
  for (const Mixture::Part& part : mixture->parts()) {
    if (part.share > 0) shares.push_back({part.examples, part.share});
  }
  return shares;
}

}  // namespace deeppipe
