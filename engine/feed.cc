#include "engine/feed.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/random.h"

namespace deeppipe {
namespace {

// An encoder-only model predicts 15% of a sentence's tokens, and at least one.
int HiddenTokens(int length) { return std::max(1, (length * 15 + 50) / 100); }

// Fills a side's sentences and positions with those in some of a window's rows, and pads its
// tokens. Returns the sentences.
std::span<const RowSpan> LayOut(const Microbatch& window, int ExampleLengths::*length, Range rows,
                                const BatchSide& side) {
  std::fill_n(side.tokens, rows.count, kNoToken);
  std::fill_n(side.positions, rows.count, 0);
  RowSpan* sentence = side.sentences;
  Range whole;
  for (const ExampleLengths& lengths : window.lengths) {
    whole = {whole.end(), lengths.*length};
    const Range part = whole.PartIn(rows);
    if (part.count == 0) continue;
    const int row = whole.first + part.first - rows.first;
    *sentence++ = {row, part.count};
    std::iota(side.positions + row, side.positions + row + part.count, part.first);
  }
  IndexWindows({side.sentences, sentence}, rows.count, side.windows);
  return {side.sentences, sentence};
}

int RowsUsed(std::span<const RowSpan> sentences) {
  return sentences.back().first + sentences.back().length;
}

// A slice's keys are its queries, at their rows of the window, and the earlier part of the first.
void LayOutKeys(const Microbatch& window, int window_rows, const Batch& batch) {
  BatchHeader& header = *batch.header;
  const std::span keys(batch.keys, header.sequences);
  for (int i = 0; i < header.sequences; ++i) {
    const RowSpan queries = batch.decoder.sentences[i];
    const int earlier = batch.decoder.positions[queries.first];
    keys[i] = {header.first_row + queries.first - earlier, earlier + queries.length};
  }
  IndexWindows(keys, window_rows, batch.key_windows);
  int end = 0;
  for (auto next = window.lengths.begin(); end <= keys.back().first; ++next) end += next->target;
  header.continues = end > RowsUsed(keys) ? 1 : 0;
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
  const int64_t most = CeilDiv(options.windows, options.replica.count) * spec.window_slices;
  memory_ =
      backend.AllocateHost(most * Batch::Bytes(spec.capacity, spec.window_slices), "micro-batches");
  losses_ = backend.AllocateHost(most * spec.capacity * 2 * SizeOf(DType::kF32), "losses");
  Arena arena(memory_.span());
  for (int i = 0; i < most; ++i) {
    batches_.push_back(Batch::Bind(arena, spec.capacity, spec.window_slices));
  }
  present_.resize(most);
}

int Feed::TargetsIn(const Microbatch& microbatch) const {
  if (spec_.depth.decoder > 0) return static_cast<int>(microbatch.tokens.scored());
  int targets = 0;
  for (const ExampleLengths& lengths : microbatch.lengths) targets += HiddenTokens(lengths.target);
  return targets;
}

void Feed::Pack(std::span<const Microbatch> windows, int64_t step) {
  source_tokens_ = 0;
  target_tokens_ = 0;
  flops_ = 0;
  for (const Microbatch& microbatch : windows) {
    if (spec_.depth.has_both()) source_tokens_ += std::ssize(microbatch.tokens.source);
    target_tokens_ += TargetsIn(microbatch);
    for (const auto [source, target] : microbatch.lengths)
      flops_ += model_.TrainingFlops(source, target);
  }
  const auto key = RandomBits(options_.seed, StreamNamed("dropout"), step);
  windows_ = options_.replica.ShareOf(static_cast<int>(windows.size()));
  for (int i = 0; i < std::ssize(batches_); ++i) {
    const int number = options_.replica.Global(i / spec_.window_slices);
    const int first_row = i % spec_.window_slices * spec_.capacity;
    present_[i] =
        number < std::ssize(windows) && first_row < std::ssize(windows[number].tokens.target);
    if (!present_[i]) continue;
    *batches_[i].header = {
        .dropout_key = {key[0], key[1]},
        .microbatch = static_cast<uint32_t>(number),
        .loss_scale = static_cast<float>(1 / std::max(1.0, static_cast<double>(target_tokens_))),
        .first_row = first_row};
    PackOne(windows[number], step, batches_[i]);
  }
}

// A model with one stack reads the target side alone.
void Feed::PackOne(const Microbatch& window, int64_t step, Batch& batch) const {
  const Range rows = {batch.header->first_row, spec_.capacity};
  batch.encoder.rows = batch.decoder.rows = 0;
  if (spec_.depth.has_both()) {
    const int used = RowsUsed(LayOut(window, &ExampleLengths::source, rows, batch.encoder));
    batch.encoder.rows = backend_.RowsToCompute(used, rows.count);
    std::ranges::copy(window.tokens.source, batch.encoder.tokens);
  }
  BatchSide& side = batch.side(spec_.last_stack());
  const std::span<const RowSpan> sentences = LayOut(window, &ExampleLengths::target, rows, side);
  batch.header->sequences = static_cast<int32_t>(sentences.size());
  side.rows = backend_.RowsToCompute(RowsUsed(sentences), rows.count);
  std::fill_n(batch.targets, rows.count, kNoToken);
  if (spec_.depth.decoder > 0) {
    PackDecoder(window, RowsUsed(sentences), batch);
  } else {
    std::ranges::copy(window.tokens.target, side.tokens);
    HideTokens(step, batch);
  }
  if (spec_.sliced()) LayOutKeys(window, spec_.window_rows(), batch);
  SortRowsByToken(batch.encoder);
  SortRowsByToken(batch.decoder);
}

// Every sentence ends with eos, so shifting them all by one row starts each with it.
void Feed::PackDecoder(const Microbatch& window, int used, const Batch& batch) const {
  const int first = batch.header->first_row;
  const auto target = window.tokens.target.begin() + first;
  int32_t* tokens = batch.decoder.tokens;
  tokens[0] = first > 0 ? target[-1] : options_.eos;
  std::copy_n(target, used - 1, tokens + 1);
  std::copy_n(target, used, batch.targets);
  const std::vector<int32_t>& unscored = window.tokens.unscored;
  for (auto place = std::ranges::lower_bound(unscored, first);
       place != unscored.end() && *place < first + used; ++place) {
    batch.targets[*place - first] = kNoToken;
  }
  const std::vector<int32_t>& openers = window.tokens.openers;
  for (int i = 0, row = -first; i < std::ssize(openers) && row < used; ++i) {
    if (row >= 0) tokens[row] = openers[i];
    row += window.lengths[i].target;
  }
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

Losses Feed::SumLosses(int window, RowSpan rows) const {
  const int first_slice = window * spec_.window_slices;
  const float* losses = row_losses(first_slice);
  Losses sums;
  for (int64_t row = rows.first; row < rows.first + rows.length; ++row) {
    const int64_t slice = first_slice + row / spec_.capacity;
    if (!present_[slice] || batches_[slice].targets[row % spec_.capacity] == kNoToken) continue;
    sums.loss += losses[2 * row];
    sums.nll += losses[2 * row + 1];
    ++sums.tokens;
  }
  return sums;
}

}  // namespace deeppipe
