// Holds the likeliest next tokens that each slice of the head finds, and merges them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "infer/next_tokens.h"
#include "runtime/backend.h"

namespace deeppipe {

class HeadChoices final : public NextTokens {
 public:
  HeadChoices(OwnHead head, int beam, Backend& backend);

  std::span<const SliceChoices> destinations() const override { return on_device_; }
  void Download(int rows) override;
  std::vector<BeamSearch::Choices> Choose(World& world, std::span<const Asker> askers) override;

 private:
  struct Scored {
    int32_t token;
    double log_prob;
  };

  // A row has its tokens, their log-probabilities within the slice, and the slice's log-sum.
  int RowWords() const { return 2 * width_ + 1; }
  int64_t SliceBytes() const { return int64_t{spec_.capacity} * RowWords() * kFloatBytes; }
  // This rank's choices.
  std::string Message(std::span<const Asker> askers) const;
  std::vector<Scored> ScoreRow(std::span<const std::string_view> by_slice, int row) const;

  const ModelSpec& spec_;
  std::vector<int> own_;
  int width_;  // The choices that a search wants for each row.
  int32_t eos_;
  Backend& backend_;
  Buffer device_memory_;
  Buffer host_memory_;
  std::vector<SliceChoices> on_device_;
  std::vector<int32_t> tokens_;
  std::vector<float> log_probs_;
};

}  // namespace deeppipe
