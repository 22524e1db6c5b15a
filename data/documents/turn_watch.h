// Notices a file of tokens whose end of sentence ends the turns of chats, and not documents. What
// follows that token is then nearly always a template's next marker.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

namespace deeppipe {

class TurnWatch {
 public:
  // `place` counts from 0 in the token's document.
  void See(int32_t token, int64_t place) {
    constexpr int kEnoughDocuments = 10000;
    if (place == 0) ++documents_;
    if (documents_ > kEnoughDocuments) return;
    if (place == 0) ++firsts_[first_ = token];
    if (place == 1) ++pairs_[{first_, token}];
  }

  // One token before every document is a start of text, so there the second token decides.
  bool Suspects() const {
    constexpr int kLeastDocuments = 8;
    constexpr size_t kRoles = 4;
    if (documents_ < kLeastDocuments) return false;
    return (firsts_.size() > 1 && ShareOfCommonest(firsts_, 1) >= 0.5) ||
           ShareOfCommonest(pairs_, kRoles) >= 0.9;
  }

 private:
  template <typename Key>
  static double ShareOfCommonest(const std::map<Key, int>& counts, size_t keys) {
    std::vector<double> sorted;
    sorted.reserve(counts.size());
    for (const auto& [key, count] : counts) sorted.push_back(count);
    std::ranges::sort(sorted, std::greater());
    const double all = std::reduce(sorted.begin(), sorted.end());
    sorted.resize(keys);
    return std::reduce(sorted.begin(), sorted.end()) / std::max(all, 1.0);
  }

  int64_t documents_ = 0;
  int32_t first_ = 0;
  std::map<int32_t, int> firsts_;
  std::map<std::pair<int32_t, int32_t>, int> pairs_;
};

}  // namespace deeppipe
