#include "infer/decoder.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "engine/evaluator.h"
#include "model/working_memory.h"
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
      stages_(room_.engine.evaluation().stages),
      plan_(room_.engine.evaluation().plan) {
  const Engine::Evaluation evaluation = room_.engine.evaluation();
  const SearchBatch::Model model = {evaluation.spec, stages_, eos};
  rank_.world.Together(
      [&] {
        CheckBeam(model, options);
        // Each stage works on one batch at a time, so more would only wait.
        for (int i = 0; i < std::min(room_.batches, plan_.stages_size()); ++i) {
          batches_.push_back(std::make_unique<SearchBatch>(model, options, rank_.backend));
        }
      },
      "the searches to be allocated");
}

void Decoder::ReserveCaches(std::span<const Prompt> prompts) {
  const CacheRows rows = batches_.front()->RowsFor(prompts);
  const int64_t bytes = batches_.front()->CacheBytes(rows) + Conveyor::MessageBytes(plan_);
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
  SearchBatch& batch = *batches_[work.microbatch];
  stages_.Decode(work, batch.batch(), batch.decoding());
}

// A library's product may round a row differently in other company. So the input alone decides
// which searches share a batch: one batch runs a whole lot, and is refilled only from that.
std::vector<std::span<const SearchOrder>> Decoder::Lots(std::span<const SearchOrder> orders) const {
  constexpr double kBatchesInALot = 4;
  constexpr double kLotsToFillAPipeline = 8;
  const auto share = [&](const SearchOrder& order) { return batches_[0]->ShareOf(*order.prompt); };
  double total = 0;
  for (const SearchOrder& order : orders) total += share(order);
  const double each = std::clamp(total / kLotsToFillAPipeline, 1.0, kBatchesInALot);
  std::vector<std::span<const SearchOrder>> lots;
  while (!orders.empty()) {
    size_t count = 1;
    for (double sum = share(orders[0]); count < orders.size(); ++count) {
      sum += share(orders[count]);
      if (sum > each) break;
    }
    lots.push_back(orders.first(count));
    orders = orders.subspan(count);
  }
  return lots;
}

void Decoder::Search(std::span<const std::span<const SearchOrder>> lots) {
  const RankPlace& place = rank_.place;
  const Conveyor::Options options = {.rank = place.rank,
                                     .world_ranks = place.OwnPipeline(),
                                     .microbatches = static_cast<int>(batches_.size())};
  std::optional<Conveyor> conveyor;
  rank_.world.Together([&] { conveyor.emplace(plan_, options, rank_.backend, rank_.transport); },
                       "the messages to be allocated");
  const auto go_on = [&](int index) {
    SearchBatch& batch = *batches_[index];
    if (batch.idle() && !lots.empty()) {
      batch.Assign(lots.front());
      lots = lots.subspan(1);
    }
    if (batch.idle()) return;
    batch.Upload();
    conveyor->Add(index);
  };
  for (int index = 0; index < options.microbatches; ++index) go_on(index);
  while (!conveyor->empty()) {
    const std::optional<int> done = conveyor->Turn(*this);
    if (done) batches_[*done]->Download();
    rank_.transport.Finish();
    if (!done) continue;
    batches_[*done]->Advance(rank_.world);
    if (room_.stop_requested && LargestOfRanks(rank_.world, room_.stop_requested() ? 1 : 0) > 0) {
      throw EvaluationStopped();
    }
    go_on(*done);
  }
}

// Sentences of one length end at about the same time, so they share a batch. The longest go first,
// and later ones then fit in the rows that they leave.
std::vector<SearchResult> Decoder::Complete(std::span<const Prompt> prompts) {
  if (prompts.empty()) return {};
  ReserveCaches(prompts);
  std::vector<SearchResult> results(prompts.size());
  std::vector<SearchOrder> orders;
  for (size_t i = 0; i < prompts.size(); ++i) orders.push_back({&prompts[i], &results[i]});
  std::ranges::stable_sort(orders, std::greater(),
                           [](const SearchOrder& order) { return order.prompt->source.size(); });
  Search(Lots(orders));
  const auto finite = [](const SearchResult& one) { return std::isfinite(one.best.front().score); };
  if (std::ranges::all_of(results, finite)) return results;
  throw SharedError("the model's output is not finite; choose an earlier one with --checkpoint",
                    /*bad_input=*/false);
}

}  // namespace deeppipe
