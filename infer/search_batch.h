// Packs several beam searches into one micro-batch, and holds their key-value cache.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/stages.h"
#include "infer/beam_search.h"
#include "infer/next_tokens.h"
#include "infer/row_pool.h"
#include "model/pass/decoding.h"
#include "model/working_memory.h"

namespace deeppipe {

struct Prompt {
  std::vector<int32_t> source;  // Empty for a language model.
  std::vector<int32_t> prefix;  // The decoder's first inputs: the end of sentence, and any more.
  int max_tokens = 0;           // To add, with the end of sentence.
  uint64_t key = 0;             // Of the random numbers, in sampling.

  // The most tokens that the decoder will have read. Neither it nor the source exceeds the
  // capacity.
  int HistoryRows() const { return static_cast<int>(prefix.size()) + max_tokens - 1; }
};

struct BatchOptions {
  SearchOptions search;
  int most_history_rows = 0;  // Of any prompt.
};

// A prompt, and where its result goes. Both must outlive the search.
struct SearchOrder {
  const Prompt* prompt;
  SearchResult* result;
};

// Every rank runs the same searches on the same choices, so only those choices travel.
//
// A pass either reads the prompts of new searches, or adds a token to all of the batch's searches.
// New ones join whenever half have ended.
class SearchBatch {
 public:
  // What a batch needs to know of the model and of this rank's part of it.
  struct Model {
    const ModelSpec& spec;
    const Stages& stages;
    int32_t eos = 0;
  };
  SearchBatch(const Model& model, const BatchOptions& options, Backend& backend);

  // Enough for any batch of these prompts, and no less than it has.
  CacheRows RowsFor(std::span<const Prompt> prompts) const;
  // What this rank's caches would take.
  int64_t CacheBytes(CacheRows rows) const;
  // The batch must be idle.
  void Reserve(CacheRows rows);

  // How much of a batch one search fills, from 0 to 1.
  double ShareOf(const Prompt& prompt) const;

  // Gives an idle batch its next searches, which must outlive them. It starts them in this order.
  void Assign(std::span<const SearchOrder> lot) { waiting_ = lot; }
  bool idle() const { return searches_.empty() && waiting_.empty(); }

  // One pass: upload it, run the stages on it, download, and advance by all ranks' choices.
  void Upload();
  const Batch& batch() const { return device_.batch; }
  const Decoding& decoding() const { return decoding_; }
  void Download() { next_tokens_->Download(device_.batch.decoder.rows); }
  void Advance(World& world);

 private:
  struct Search : SearchOrder {
    BeamSearch beam;
    int source_row;
    int history_row;
  };
  // The same layout on the host and on the back end.
  struct Input {
    Batch batch;
    Decoding::Searches searches;
    RowSpan* histories = nullptr;
    RowMove* inherited = nullptr;
    RowMove* appended = nullptr;
    RowMove* sources = nullptr;

    static Input Bind(Arena& arena, int capacity);
  };
  void Refill();
  // Those of the present pass.
  std::span<Search> Passing() {
    return std::span(searches_).last(new_ > 0 ? new_ : searches_.size());
  }
  void PackSources();
  void PackHypotheses();

  Model model_;
  Backend& backend_;
  SearchOptions options_;
  int capacity_;
  int history_capacity_;
  std::unique_ptr<NextTokens> next_tokens_;
  CacheRows cache_rows_;
  Buffer cache_memory_;
  std::vector<LayerCache> caches_;
  Buffer host_memory_;
  Buffer device_memory_;
  Input host_;
  Input device_;
  Decoding decoding_;
  RowPool history_rows_;
  RowPool source_rows_;
  std::span<const SearchOrder> waiting_;
  std::vector<Search> searches_;
  size_t new_ = 0;        // The last of them, whose prompts the present pass reads.
  size_t refill_at_ = 0;  // New searches join once no more than this many are left.
};

}  // namespace deeppipe
