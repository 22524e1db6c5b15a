// Holds the likeliest next tokens that each slice of the head finds, and merges them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "infer/beam_search.h"
#include "model/decoding.h"
#include "model/spec.h"
#include "runtime/backend.h"

namespace deeppipe {

class HeadChoices {
 public:
  // `own` are the slices that this rank holds, in order.
  HeadChoices(const ModelSpec& spec, std::vector<int> own, int beam, int32_t eos, Backend& backend);

  // By slice. Only this rank's are set.
  std::span<const SliceChoices> on_device() const { return on_device_; }
  void Download(int rows);
  // Once the download is done: this rank's choices for these rows, as a message.
  std::string Message(std::span<const int> rows) const;
  // Takes the messages of all ranks, for as many rows. What it returns lasts until the next call.
  std::vector<BeamSearch::Choices> Merge(std::span<const std::string> messages, int rows);

 private:
  struct Scored {
    int32_t token;
    double log_prob;
  };

  // A row has its tokens, their log-probabilities within the slice, and the slice's log-sum.
  int RowWords() const { return 2 * width_ + 1; }
  int64_t SliceBytes() const { return int64_t{spec_.capacity} * RowWords() * kFloatBytes; }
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
