#include "infer/choices.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

namespace deeppipe {
namespace {

template <typename T>
T WordAt(std::string_view bytes, int64_t index) {
  T word = {};
  std::memcpy(&word, &bytes[index * sizeof(T)], sizeof(T));
  return word;
}

}  // namespace

HeadChoices::HeadChoices(OwnHead head, int beam, Backend& backend)
    : spec_(head.spec),
      own_(std::move(head.slices)),
      width_(std::min(beam + 1, spec_.vocabulary)),
      eos_(head.eos),
      backend_(backend),
      device_memory_(backend.Allocate(std::ssize(own_) * SliceBytes(), "a search's choices")),
      host_memory_(backend.AllocateHost(device_memory_.size(), "a search's choices")),
      on_device_(spec_.slices()) {
  std::byte* next = device_memory_.data();
  for (const int slice : own_) {
    const auto rows = [&](DType dtype) {
      return Tensor::Dense(next, dtype, spec_.capacity, RowWords());
    };
    const int count = std::min(width_, spec_.Slice(slice).count);
    on_device_[slice] = {rows(DType::kI32).Cols(0, count), rows(DType::kF32).Cols(width_, count),
                         rows(DType::kF32).Cols(2 * width_, 1)};
    next += SliceBytes();
  }
}

void HeadChoices::Download(int rows) {
  for (int64_t first = 0; first < device_memory_.size(); first += SliceBytes()) {
    backend_.Download(host_memory_.data() + first, device_memory_.data() + first,
                      int64_t{rows} * RowWords() * kFloatBytes);
  }
}

std::string HeadChoices::Message(std::span<const Asker> askers) const {
  const int64_t row_bytes = RowWords() * kFloatBytes;
  std::string message;
  const char* next = host_memory_.As<char>();
  for (const int32_t slice : own_) {
    message.append(reinterpret_cast<const char*>(&slice), sizeof(slice));
    for (const Asker& asker : askers) message.append(next + asker.row * row_bytes, row_bytes);
    next += SliceBytes();
  }
  return message;
}

std::vector<HeadChoices::Scored> HeadChoices::ScoreRow(std::span<const std::string_view> by_slice,
                                                       int row) const {
  const int64_t first = int64_t{row} * RowWords();
  const auto log_sum = [&](std::string_view slice) -> double {
    return WordAt<float>(slice, first + RowWords() - 1);
  };
  double largest = -std::numeric_limits<double>::infinity();
  for (const std::string_view slice : by_slice) largest = std::max(largest, log_sum(slice));
  double sum = 0;
  for (const std::string_view slice : by_slice) sum += std::exp(log_sum(slice) - largest);

  std::vector<Scored> scored;
  for (int slice = 0; slice < std::ssize(by_slice); ++slice) {
    const Range tokens = spec_.Slice(slice);
    const double log_share = log_sum(by_slice[slice]) - largest - std::log(sum);
    for (int i = 0; i < std::min(width_, tokens.count); ++i) {
      scored.push_back({tokens.first + WordAt<int32_t>(by_slice[slice], first + i),
                        WordAt<float>(by_slice[slice], first + width_ + i) + log_share});
    }
  }
  return scored;
}

std::vector<BeamSearch::Choices> HeadChoices::Choose(World& world, std::span<const Asker> askers) {
  const std::vector<std::string> messages = world.AllGather(Message(askers), "the next tokens");
  const auto rows = static_cast<int>(askers.size());
  const size_t slice_bytes = sizeof(int32_t) * (1 + static_cast<size_t>(rows) * RowWords());
  std::vector<std::string_view> by_slice(spec_.slices());
  for (std::string_view rest : messages) {
    for (; !rest.empty(); rest.remove_prefix(slice_bytes)) {
      by_slice[WordAt<int32_t>(rest, 0)] = rest.substr(sizeof(int32_t));
    }
  }
  const auto rank = [&](const Scored& one) {
    return std::pair(one.token != eos_, std::isnan(one.log_prob) ? 0 : -one.log_prob);
  };
  tokens_.resize(static_cast<size_t>(rows) * width_);
  log_probs_.resize(tokens_.size());
  std::vector<BeamSearch::Choices> choices;
  for (int row = 0; row < rows; ++row) {
    std::vector<Scored> scored = ScoreRow(by_slice, row);
    std::ranges::stable_sort(scored, {}, rank);
    const size_t first = static_cast<size_t>(row) * width_;
    for (int i = 0; i < width_; ++i) {
      tokens_[first + i] = scored[i].token;
      log_probs_[first + i] = static_cast<float>(scored[i].log_prob);
    }
    choices.push_back(
        {std::span(tokens_).subspan(first, width_), std::span(log_probs_).subspan(first, width_)});
  }
  return choices;
}

}  // namespace deeppipe
