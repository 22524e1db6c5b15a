#include "engine/feed.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/random.h"

namespace deeppipe {
namespace {

// An encoder-only model predicts 15% of a sentence's tokens, and at least one.
int HiddenTokens(int length) { return std::max(1, (length * 15 + 50) / 100); }

// Fills a side's sentences and positions, and pads its tokens. Returns the rows used.
int LayOut(const Microbatch& microbatch, int ExampleLengths::*length, int capacity,
           const BatchSide& side) {
  std::fill_n(side.tokens, capacity, kNoToken);
  std::fill_n(side.positions, capacity, 0);
  int row = 0;
  RowSpan* sentence = side.sentences;
  for (const ExampleLengths& lengths : microbatch.lengths) {
    *sentence++ = {row, lengths.*length};
    std::iota(side.positions + row, side.positions + row + lengths.*length, 0);
    row += lengths.*length;
  }
  IndexWindows({side.sentences, sentence}, capacity, side.windows);
  return row;
}

void SortRowsByToken(const BatchSide& side) {
  const std::span<int32_t> rows(side.rows_by_token, side.rows);
  std::iota(rows.begin(), rows.end(), 0);
  // As an unsigned number, kNoToken comes last.
  std::ranges::sort(rows, {}, [&](int32_t row) {
    return std::pair(static_cast<uint32_t>(side.tokens[row]), row);
  });
}

}  // namespace

Feed::Feed(const ModelSpec& spec, const FeedOptions& options, Backend& backend)
    : spec_(spec), model_(spec), options_(options), backend_(backend) {
  // All replicas rehearse one plan, which is for the largest share.
  const int64_t most = CeilDiv(options.microbatches, options.replica.count);
  memory_ = backend.AllocateHost(most * Batch::Bytes(spec.capacity), "micro-batches");
  losses_ = backend.AllocateHost(most * spec.capacity * 2 * SizeOf(DType::kF32), "losses");
  Arena arena(memory_.span());
  for (int i = 0; i < most; ++i) batches_.push_back(Batch::Bind(arena, spec.capacity));
}

int Feed::TargetsIn(const Microbatch& microbatch) const {
  if (spec_.depth.decoder > 0) return static_cast<int>(microbatch.tokens.target.size());
  int targets = 0;
  for (const ExampleLengths& lengths : microbatch.lengths) targets += HiddenTokens(lengths.target);
  return targets;
}

void Feed::Pack(std::span<const Microbatch> microbatches, int64_t step) {
  source_tokens_ = 0;
  target_tokens_ = 0;
  flops_ = 0;
  for (const Microbatch& microbatch : microbatches) {
    if (spec_.depth.has_both()) source_tokens_ += std::ssize(microbatch.tokens.source);
    target_tokens_ += TargetsIn(microbatch);
    for (const auto [source, target] : microbatch.lengths)
      flops_ += model_.TrainingFlops(source, target);
  }
  const auto key = RandomBits(options_.seed, StreamNamed("dropout"), step);
  count_ = options_.replica.ShareOf(static_cast<int>(microbatches.size()));
  for (int i = 0; i < count_; ++i) {
    const int number = options_.replica.Global(i);
    *batches_[i].header = {
        .dropout_key = {key[0], key[1]},
        .microbatch = static_cast<uint32_t>(number),
        .sequences = static_cast<int32_t>(microbatches[number].lengths.size()),
        .loss_scale = static_cast<float>(1 / static_cast<double>(target_tokens_))};
    PackOne(microbatches[number], step, batches_[i]);
  }
}

// A model with one stack reads the target side alone.
void Feed::PackOne(const Microbatch& microbatch, int64_t step, Batch& batch) const {
  const int capacity = spec_.capacity;
  const std::vector<int32_t>& target = microbatch.tokens.target;
  batch.encoder.rows = batch.decoder.rows = 0;
  if (spec_.depth.has_both()) {
    const int used = LayOut(microbatch, &ExampleLengths::source, capacity, batch.encoder);
    batch.encoder.rows = backend_.RowsToCompute(used, capacity);
    std::ranges::copy(microbatch.tokens.source, batch.encoder.tokens);
  }

  BatchSide& side = batch.side(spec_.last_stack());
  const int used = LayOut(microbatch, &ExampleLengths::target, capacity, side);
  side.rows = backend_.RowsToCompute(used, capacity);
  std::fill_n(batch.targets, capacity, kNoToken);
  if (spec_.depth.decoder > 0) {
    // Every sentence ends with eos, so shifting them all by one row starts each with it.
    side.tokens[0] = options_.eos;
    std::copy(target.begin(), target.end() - 1, side.tokens + 1);
    const std::vector<int32_t>& openers = microbatch.tokens.openers;
    for (size_t i = 0; i < openers.size(); ++i) side.tokens[side.sentences[i].first] = openers[i];
    std::ranges::copy(target, batch.targets);
  } else {
    std::ranges::copy(target, side.tokens);
    HideTokens(step, batch);
  }
  SortRowsByToken(batch.encoder);
  SortRowsByToken(batch.decoder);
}

// As in BERT, a chosen token is masked 8 times in 10, made random once, and left alone once.
void Feed::HideTokens(int64_t step, Batch& batch) const {
  const uint64_t stream = StreamNamed("masking") + step;
  for (const RowSpan& sentence : std::span(batch.encoder.sentences, batch.header->sequences)) {
    uint32_t wanted = HiddenTokens(sentence.length);
    for (int place = 0; place < sentence.length; ++place) {
      const int row = sentence.first + place;
      const auto bits =
          RandomBits(options_.seed, stream, (uint64_t{batch.header->microbatch} << 32) + row);
      if (bits[0] % (sentence.length - place) >= wanted) continue;
      --wanted;
      int32_t& token = batch.encoder.tokens[row];
      batch.targets[row] = token;
      if (bits[1] % 10 < 8) token = options_.mask;
      if (bits[1] % 10 == 8) token = static_cast<int32_t>(bits[2] % spec_.vocabulary);
    }
  }
}

float* Feed::row_losses(int microbatch) const {
  return losses_.As<float>() + int64_t{microbatch} * spec_.capacity * 2;
}

Losses Feed::SumLosses(int microbatch, RowSpan rows) const {
  const float* losses = row_losses(microbatch);
  Losses sums;
  for (int64_t row = rows.first; row < rows.first + rows.length; ++row) {
    if (batches_[microbatch].targets[row] == kNoToken) continue;
    sums.loss += losses[2 * row];
    sums.nll += losses[2 * row + 1];
    ++sums.tokens;
  }
  return sums;
}

}  // namespace deeppipe
