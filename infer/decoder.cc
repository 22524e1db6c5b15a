#include "infer/decoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/evaluator.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr int kMaxCacheRows = 1 << 30;

void CheckBeam(const SearchBatch::Model& model, const BatchOptions& options) {
  if (options.search.beam > model.spec.capacity) {
    throw UserError(
        "--beam={} is over train.microbatch_tokens={}; lower the one or raise the other",
        options.search.beam, model.spec.capacity);
  }
  if (int64_t{options.search.beam} * options.most_history_rows > kMaxCacheRows) {
    throw UserError(
        "--beam={} hypotheses of {} tokens are over the limit of {} in all; lower it or "
        "--max_tokens",
        options.search.beam, options.most_history_rows, kMaxCacheRows);
  }
}

double LargestOfRanks(World& world, double own) {
  std::vector<double> by_rank(world.size());
  by_rank[world.rank()] = own;
  world.Merge(by_rank, "the searches to go on");
  return std::ranges::max(by_rank);
}

}  // namespace

Decoder::Decoder(DecoderRoom room, int32_t eos, const BatchOptions& options)
    : room_(std::move(room)),
      rank_(room_.engine.rank()),
      stages_(room_.engine.evaluation().stages) {
  const Engine::Evaluation evaluation = room_.engine.evaluation();
  const SearchBatch::Model model = {evaluation.spec, stages_, eos};
  rank_.world.Together(
      [&] {
        CheckBeam(model, options);
        for (int i = 0; i < std::min(room_.batches, evaluation.plan.microbatches()); ++i) {
          batches_.push_back(std::make_unique<SearchBatch>(model, options, rank_.backend));
        }
      },
      "the searches to be allocated");
}

// The batches hold the same prompts however many of them there are.
void Decoder::ReserveCaches(std::span<const Prompt> prompts) {
  const CacheRows rows = batches_.front()->RowsFor(prompts);
  const int64_t bytes = batches_.front()->CacheBytes(rows);
  const int64_t spare = std::max<int64_t>(room_.spare_bytes, 0);
  const int64_t fitting =
      bytes == 0 ? std::ssize(batches_) : spare / bytes + (room_.one_is_planned ? 1 : 0);
  const double surplus = LargestOfRanks(
      rank_.world, static_cast<double>(std::max<int64_t>(std::ssize(batches_) - fitting, 0)));
  batches_.resize(std::max<size_t>(batches_.size() - static_cast<size_t>(surplus), 1));
  rank_.world.Together(
      [&] {
        const int64_t allowed = room_.engine.device().memory_bytes[rank_.world.rank()];
        if (fitting == 0) {
          throw UserError(
              "the model and its key-value cache need {}, and a rank may use {}; lower --beam or "
              "train.microbatch_tokens",
              FormatBytes(allowed - spare + bytes), FormatBytes(allowed));
        }
        for (const auto& batch : batches_) batch->Reserve(rows);
      },
      "the key-value cache to be allocated");
}

void Decoder::Run(const Work& work) {
  SearchBatch& batch = *busy_[work.microbatch];
  stages_.Decode(work, batch.batch(), batch.decoding());
}

void Decoder::Pass() {
  for (SearchBatch* batch : busy_) batch->Upload();
  room_.executor.Run(*this, static_cast<int>(busy_.size()));
  for (SearchBatch* batch : busy_) batch->Download();
  rank_.transport.Finish();
  for (SearchBatch* batch : busy_) batch->Advance(rank_.world);
  if (!room_.stop_requested) return;
  if (LargestOfRanks(rank_.world, room_.stop_requested() ? 1 : 0) > 0) throw EvaluationStopped();
}

// Sentences of one length end at about the same time, so they share a batch.
std::vector<SearchResult> Decoder::Complete(std::span<const Prompt> prompts) {
  if (prompts.empty()) return {};
  ReserveCaches(prompts);
  std::vector<size_t> order(prompts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return prompts[i].source.size(); });
  std::vector<SearchResult> results(prompts.size());
  auto next = order.begin();
  while (true) {
    busy_.clear();
    for (const auto& batch : batches_) {
      if (batch->idle()) {
        while (next != order.end() && batch->TryAdd(prompts[*next], results[*next])) ++next;
      }
      if (!batch->idle()) busy_.push_back(batch.get());
    }
    if (busy_.empty()) break;
    Pass();
  }
  const auto finite = [](const SearchResult& one) { return std::isfinite(one.best.front().score); };
  if (std::ranges::all_of(results, finite)) return results;
  throw SharedError("the model's output is not finite; choose an earlier one with --checkpoint",
                    /*bad_input=*/false);
}

}  // namespace deeppipe
