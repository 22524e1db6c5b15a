#include "infer/search_batch.h"

#include <algorithm>
#include <numeric>

#include "data/batching/shuffle.h"
#include "infer/choices.h"
#include "infer/sampler.h"

namespace deeppipe {
namespace {

std::vector<LayerCache> BindCaches(Arena& arena, const SearchBatch::Model& model, CacheRows rows) {
  return LayerCache::Bind(arena, model.spec, rows, [&](int layer) {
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
  return {Batch::Bind(arena, capacity), arena.Take<RowSpan>(capacity),
          arena.Take<RowMove>(capacity), arena.Take<RowMove>(capacity)};
}

CacheRows SearchBatch::RowsFor(std::span<const Prompt> prompts) const {
  int64_t history = 0;
  int64_t source = 0;
  for (const Prompt& prompt : prompts) {
    history += int64_t{options_.beam} * prompt.HistoryRows();
    source += std::ssize(prompt.source);
  }
  const int source_rows =
      backend_.RowsToCompute(static_cast<int>(std::min<int64_t>(source, capacity_)), capacity_);
  return {static_cast<int>(std::clamp<int64_t>(history, cache_rows_.history, history_capacity_)),
          std::max(source_rows, cache_rows_.source)};
}

int64_t SearchBatch::CacheBytes(CacheRows rows) const {
  Arena counter;
  BindCaches(counter, model_, rows);
  return counter.used();
}

void SearchBatch::Reserve(CacheRows rows) {
  if (rows.history == cache_rows_.history && rows.source == cache_rows_.source) return;
  cache_memory_ = {};
  cache_memory_ = backend_.Allocate(CacheBytes(rows), "the key-value cache");
  Arena cache(cache_memory_.span());
  caches_ = BindCaches(cache, model_, rows);
  decoding_.caches = caches_;
  cache_rows_ = rows;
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
  decoding_ = {.histories = device_.histories,
               .inherited = {device_.inherited},
               .appended = {device_.appended},
               .eos = model.eos,
               .choices = next_tokens_->destinations()};
}

bool SearchBatch::TryAdd(const Prompt& prompt, SearchResult& result) {
  if (idle()) {
    used_ = {};
    started_ = false;
  }
  const Used used = {used_.source_rows + static_cast<int>(prompt.source.size()),
                     used_.prefix_rows + static_cast<int>(prompt.prefix.size()),
                     used_.history_rows + options_.beam * prompt.HistoryRows()};
  if (used.source_rows > capacity_ || used.prefix_rows > capacity_ ||
      (std::ssize(searches_) + 1) * options_.beam > capacity_ ||
      used.history_rows > history_capacity_) {
    return false;
  }
  searches_.push_back({&prompt, &result, BeamSearch(options_, prompt.max_tokens), used_.source_rows,
                       used_.history_rows});
  used_ = used;
  return true;
}

void SearchBatch::PackSources() {
  device_.batch.encoder.rows = 0;
  if (started_ || used_.source_rows == 0) return;
  std::fill_n(host_.batch.encoder.tokens, capacity_, kNoToken);
  for (const Search& search : searches_) {
    Put(host_.batch.encoder, search.source_row, search.prompt->source, 0);
  }
  device_.batch.encoder.rows = backend_.RowsToCompute(used_.source_rows, capacity_);
}

void SearchBatch::PackHypotheses() {
  const Batch& batch = host_.batch;
  std::fill_n(batch.decoder.tokens, capacity_, kNoToken);
  int row = 0;
  int count = 0;
  decoding_.inherited.count = 0;
  for (const Search& search : searches_) {
    const Prompt& prompt = *search.prompt;
    const auto history = [&](int slot) { return search.history_row + slot * prompt.HistoryRows(); };
    for (const BeamSearch::Hypothesis& hypothesis : search.beam.live()) {
      const std::span<const int32_t> fresh =
          started_ ? std::span(hypothesis.tokens).last(1) : std::span(prompt.prefix);
      const auto length = static_cast<int>(prompt.prefix.size() + hypothesis.tokens.size());
      const int cached = length - static_cast<int>(fresh.size());
      const int own = history(hypothesis.slot);
      if (hypothesis.slot != hypothesis.parent_slot) {
        host_.inherited[decoding_.inherited.count++] = {history(hypothesis.parent_slot), own,
                                                        cached};
      }
      host_.appended[count] = {row, own + cached, length - cached};
      host_.histories[count] = {own, length};
      batch.encoder.sentences[count] = {search.source_row, static_cast<int>(prompt.source.size())};
      batch.decoder.sentences[count++] = {row, length - cached};
      row = Put(batch.decoder, row, fresh, cached);
    }
  }
  batch.header->sequences = count;
  for (const BatchSide& side : {batch.encoder, batch.decoder}) {
    IndexWindows(std::span(side.sentences, count), capacity_, side.windows);
  }
  decoding_.appended.count = count;
  device_.batch.decoder.rows = backend_.RowsToCompute(row, capacity_);
}

void SearchBatch::Upload() {
  PackSources();
  PackHypotheses();
  started_ = true;
  backend_.Upload(device_memory_.data(), host_memory_.data(), host_memory_.size());
}

// A hypothesis goes on from its last row.
void SearchBatch::Advance(World& world) {
  std::vector<NextTokens::Asker> askers;
  for (const Search& search : searches_) {
    for (const BeamSearch::Hypothesis& hypothesis : search.beam.live()) {
      const RowSpan own = host_.batch.decoder.sentences[askers.size()];
      askers.push_back({.row = own.first + own.length - 1,
                        .key = MixWords(search.prompt->key, hypothesis.tokens.size()),
                        .may_end = search.beam.MayEnd(hypothesis)});
    }
  }
  const std::vector<BeamSearch::Choices> choices = next_tokens_->Choose(world, askers);
  std::span<const BeamSearch::Choices> rest = choices;
  for (Search& search : searches_) {
    const size_t hypotheses = search.beam.live().size();
    search.beam.Advance(rest.first(hypotheses));
    rest = rest.subspan(hypotheses);
    if (search.beam.live().empty()) *search.result = search.beam.result();
  }
  std::erase_if(searches_, [](const Search& search) { return search.beam.live().empty(); });
}

}  // namespace deeppipe
