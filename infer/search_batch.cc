#include "infer/search_batch.h"

#include <glog/logging.h>

#include <algorithm>
#include <numeric>

#include "data/batching/shuffle.h"
#include "infer/choices.h"
#include "infer/sampler.h"
#include "model/working_memory.h"

namespace deeppipe {
namespace {

std::vector<LayerCache> BindOwnCaches(Arena& arena, const SearchBatch::Model& model,
                                      CacheRows rows) {
  return BindCaches(arena, model.spec, rows, [&](int layer) {
    return model.stages.Holds({Stack::kDecoder, layer});
  });
}

std::unique_ptr<NextTokens> NextTokensFor(const SearchBatch::Model& model,
                                          const SearchOptions& options, Backend& backend) {
  const NextTokens::OwnHead head = {model.spec, model.stages.slices(), model.eos};
  if (options.sampling) return std::make_unique<Sampler>(head, *options.sampling, backend);
  return std::make_unique<HeadChoices>(head, options.beam, backend);
}

// Writes tokens at `row`, and returns the row after them.
int Put(const BatchSide& side, int row, std::span<const int32_t> tokens, int first_position) {
  std::ranges::copy(tokens, side.tokens + row);
  std::iota(side.positions + row, side.positions + row + tokens.size(), first_position);
  return row + static_cast<int>(tokens.size());
}

}  // namespace

SearchBatch::Input SearchBatch::Input::Bind(Arena& arena, int capacity) {
  return {Batch::Bind(arena, capacity),
          {arena.Take<BatchHeader>(1), arena.Take<RowSpan>(capacity),
           arena.Take<int32_t>(WindowsIn(capacity))},
          arena.Take<RowSpan>(capacity),
          arena.Take<RowMove>(capacity),
          arena.Take<RowMove>(capacity),
          arena.Take<RowMove>(capacity)};
}

CacheRows SearchBatch::RowsFor(std::span<const Prompt> prompts) const {
  int64_t history = 0;
  int64_t source = 0;
  for (const Prompt& prompt : prompts) {
    history += int64_t{options_.beam} * prompt.HistoryRows();
    source += std::ssize(prompt.source);
  }
  return {static_cast<int>(std::clamp<int64_t>(history, cache_rows_.history, history_capacity_)),
          static_cast<int>(std::clamp<int64_t>(source, cache_rows_.source, capacity_))};
}

int64_t SearchBatch::CacheBytes(CacheRows rows) const {
  Arena counter;
  BindOwnCaches(counter, model_, rows);
  return counter.used();
}

void SearchBatch::Reserve(CacheRows rows) {
  if (rows.history == cache_rows_.history && rows.source == cache_rows_.source) return;
  cache_memory_ = {};
  cache_memory_ = backend_.Allocate(CacheBytes(rows), "the key-value cache");
  Arena cache(cache_memory_.span());
  caches_ = BindOwnCaches(cache, model_, rows);
  decoding_.caches = caches_;
  cache_rows_ = rows;
  history_rows_ = RowPool(rows.history);
  source_rows_ = RowPool(rows.source);
}

SearchBatch::SearchBatch(const Model& model, const BatchOptions& options, Backend& backend)
    : model_(model),
      backend_(backend),
      options_(options.search),
      capacity_(model.spec.capacity),
      history_capacity_(
          MostCacheRows(model.spec, options_.beam, options.most_history_rows).history),
      next_tokens_(NextTokensFor(model, options_, backend)) {
  Arena counter;
  Input::Bind(counter, capacity_);
  host_memory_ = backend_.AllocateHost(counter.used(), "a search's tokens");
  device_memory_ = backend_.Allocate(counter.used(), "a search's tokens");
  Arena host(host_memory_.span());
  Arena device(device_memory_.span());
  host_ = Input::Bind(host, capacity_);
  device_ = Input::Bind(device, capacity_);
  decoding_ = {.searches = device_.searches,
               .histories = device_.histories,
               .inherited = {device_.inherited},
               .appended = {device_.appended},
               .sources = {device_.sources},
               .eos = model.eos,
               .choices = next_tokens_->destinations()};
}

double SearchBatch::ShareOf(const Prompt& prompt) const {
  const double rows = std::max<double>(
      options_.beam, static_cast<double>(std::max(prompt.source.size(), prompt.prefix.size())));
  const double history = static_cast<double>(options_.beam) * prompt.HistoryRows();
  return std::max(rows / capacity_, history / history_capacity_);
}

// The source cache has no more rows than a pass, so the new sources fit in one.
void SearchBatch::Refill() {
  new_ = 0;
  if (searches_.size() > refill_at_) return;
  for (int64_t prefix_rows = 0; !waiting_.empty(); waiting_ = waiting_.subspan(1), ++new_) {
    const Prompt& prompt = *waiting_.front().prompt;
    const auto source = static_cast<int>(prompt.source.size());
    const int history = options_.beam * prompt.HistoryRows();
    const std::optional<int> source_row = source_rows_.Find(source);
    const std::optional<int> history_row = history_rows_.Find(history);
    prefix_rows += std::ssize(prompt.prefix);
    if (!source_row || !history_row || prefix_rows > capacity_ ||
        (std::ssize(searches_) + 1) * options_.beam > capacity_) {
      break;
    }
    source_rows_.Take(*source_row, source);
    history_rows_.Take(*history_row, history);
    searches_.push_back(
        {waiting_.front(), BeamSearch(options_, prompt.max_tokens), *source_row, *history_row});
  }
  CHECK(!searches_.empty()) << "a prompt does not fit in an empty batch";
  refill_at_ = searches_.size() / 2;
}

// A pass that reads sources attends to them as they are packed, and a later one in the cache.
void SearchBatch::PackSources() {
  const BatchSide& side = host_.batch.encoder;
  std::fill_n(side.tokens, capacity_, kNoToken);
  int row = 0;
  int count = 0;
  for (const Search& search : Passing()) {
    const std::vector<int32_t>& source = search.prompt->source;
    const auto length = static_cast<int>(source.size());
    host_.sources[count] = {row, search.source_row, length};
    side.sentences[count++] = {new_ > 0 ? row : search.source_row, length};
    if (new_ > 0) row = Put(side, row, source, 0);
  }
  if (new_ > 0) IndexWindows(std::span(side.sentences, count), capacity_, side.windows);
  decoding_.sources.count = static_cast<int>(new_);
  device_.batch.encoder.rows = row == 0 ? 0 : backend_.RowsToCompute(row, capacity_);
}

void SearchBatch::PackHypotheses() {
  const Batch& batch = host_.batch;
  std::fill_n(batch.decoder.tokens, capacity_, kNoToken);
  int row = 0;
  int count = 0;
  int searches = 0;
  decoding_.inherited.count = 0;
  decoding_.long_prompts = false;
  for (const Search& search : Passing()) {
    const Prompt& prompt = *search.prompt;
    const int first_row = row;
    const auto history = [&](int slot) { return search.history_row + slot * prompt.HistoryRows(); };
    for (const BeamSearch::Hypothesis& hypothesis : search.beam.live()) {
      const std::span<const int32_t> fresh =
          new_ > 0 ? std::span(prompt.prefix) : std::span(hypothesis.tokens).last(1);
      if (std::ssize(fresh) >= kLongSequenceTokens) decoding_.long_prompts = true;
      const auto length = static_cast<int>(prompt.prefix.size() + hypothesis.tokens.size());
      const int cached = length - static_cast<int>(fresh.size());
      const int own = history(hypothesis.slot);
      if (hypothesis.slot != hypothesis.parent_slot) {
        host_.inherited[decoding_.inherited.count++] = {history(hypothesis.parent_slot), own,
                                                        cached};
      }
      host_.appended[count] = {row, own + cached, length - cached};
      host_.histories[count] = {own, length};
      batch.decoder.sentences[count++] = {row, length - cached};
      row = Put(batch.decoder, row, fresh, cached);
    }
    host_.searches.rows[searches++] = {first_row, row - first_row};
  }
  host_.searches.header->sequences = searches;
  IndexWindows(std::span(host_.searches.rows, searches), capacity_, host_.searches.windows);
  batch.header->sequences = count;
  IndexWindows(std::span(batch.decoder.sentences, count), capacity_, batch.decoder.windows);
  decoding_.appended.count = count;
  device_.batch.decoder.rows = backend_.RowsToCompute(row, capacity_);
}

void SearchBatch::Upload() {
  Refill();
  PackSources();
  PackHypotheses();
  backend_.Upload(device_memory_.data(), host_memory_.data(), host_memory_.size());
}

// A hypothesis goes on from its last row.
void SearchBatch::Advance(World& world) {
  std::vector<NextTokens::Asker> askers;
  for (const Search& search : Passing()) {
    for (const BeamSearch::Hypothesis& hypothesis : search.beam.live()) {
      const RowSpan own = host_.batch.decoder.sentences[askers.size()];
      askers.push_back({.row = own.first + own.length - 1,
                        .key = MixWords(search.prompt->key, hypothesis.tokens.size()),
                        .may_end = search.beam.MayEnd(hypothesis)});
    }
  }
  const std::vector<BeamSearch::Choices> choices = next_tokens_->Choose(world, askers);
  std::span<const BeamSearch::Choices> rest = choices;
  for (Search& search : Passing()) {
    const size_t hypotheses = search.beam.live().size();
    search.beam.Advance(rest.first(hypotheses));
    rest = rest.subspan(hypotheses);
    if (!search.beam.live().empty()) continue;
    *search.result = search.beam.result();
    source_rows_.Return(search.source_row);
    history_rows_.Return(search.history_row);
  }
  std::erase_if(searches_, [](const Search& search) { return search.beam.live().empty(); });
}

}  // namespace deeppipe
