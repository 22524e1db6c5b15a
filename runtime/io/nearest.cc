#include "runtime/io/nearest.h"

#include <algorithm>
#include <iterator>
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

// A slip of the fingers, or a name that was shortened or lengthened.
bool IsNear(std::string_view word, std::string_view name) {
  const auto [shorter, longer] =
      std::minmax({word, name}, [](auto a, auto b) { return a.size() < b.size(); });
  const size_t slips = std::clamp<size_t>((longer.size() + 1) / 3, 1, 3);
  return EditDistance(word, name) <= slips ||
         (shorter.size() >= 3 && longer.find(shorter) != std::string_view::npos);
}

}  // namespace

std::string DidYouMean(std::string_view word, std::span<const std::string> candidates) {
  // The last part of a dotted name counts most, so that `train.lr` finds `optimizer.lr`.
  const auto distance = [&](const std::string& candidate) {
    return 8 * EditDistance(AfterLastDot(word), AfterLastDot(candidate)) +
           EditDistance(word, candidate);
  };
  std::vector<std::string> near;
  std::ranges::copy_if(candidates, std::back_inserter(near), [&](const std::string& candidate) {
    return IsNear(AfterLastDot(word), AfterLastDot(candidate));
  });
  return near.empty() ? "" : "did you mean " + *std::ranges::min_element(near, {}, distance) + "? ";
}

}  // namespace deeppipe
