// Hands out runs of a cache's rows, and takes them back in any order.
#pragma once

#include <map>
#include <optional>

namespace deeppipe {

class RowPool {
 public:
  explicit RowPool(int rows = 0) : rows_(rows) {}

  // The first row of the first gap that is large enough, if there is one.
  std::optional<int> Find(int count) const {
    int first = 0;
    for (const auto& [taken, end] : ends_) {
      if (taken - first >= count) break;
      first = end;
    }
    return rows_ - first >= count ? std::optional(first) : std::nullopt;
  }

  void Take(int first, int count) {
    if (count > 0) ends_[first] = first + count;
  }
  void Return(int first) { ends_.erase(first); }

 private:
  int rows_;
  std::map<int, int> ends_;  // Of the runs that are taken, by their first rows.
};

}  // namespace deeppipe
