#include "runtime/io/nearest.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace deeppipe {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({replace, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

std::string_view AfterLastDot(std::string_view name) { return name.substr(name.rfind('.') + 1); }

}  // namespace

std::string Nearest(std::string_view word, std::span<const std::string> candidates) {
  // The last part of a dotted name counts most, so that `train.lr` finds `optimizer.lr`.
  const auto distance = [&](const std::string& candidate) {
    return 8 * EditDistance(AfterLastDot(word), AfterLastDot(candidate)) +
           EditDistance(word, candidate);
  };
  return candidates.empty() ? "" : *std::ranges::min_element(candidates, {}, distance);
}

}  // namespace deeppipe
