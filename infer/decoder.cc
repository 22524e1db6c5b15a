#include "infer/decoder.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr int kMaxCacheRows = 1 << 30;

void CheckBeam(const SearchBatch::Model& model, const DecodingOptions& options) {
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

}  // namespace

Decoder::Decoder(Engine& engine, int32_t eos, const DecodingOptions& options)
    : rank_(engine.rank()),
      stages_(engine.stages()),
      plan_(engine.forward_plan()),
      allowed_bytes_(engine.device().memory_bytes[rank_.world.rank()]),
      spare_bytes_(engine.SpareBytes()) {
  const SearchBatch::Model model = {engine.spec(), stages_, eos};
  rank_.world.Together(
      [&] {
        CheckBeam(model, options);
        for (int i = 0; i < plan_.microbatches(); ++i) {
          batches_.push_back(std::make_unique<SearchBatch>(model, options, rank_.backend));
        }
      },
      "the searches to be allocated");
  executor_ = engine.MakeExecutor(plan_);
}

void Decoder::ReserveCaches(std::span<const Prompt> prompts) {
  const SearchBatch::CacheRows rows = batches_.front()->RowsFor(prompts);
  const int64_t bytes = std::ssize(batches_) * batches_.front()->CacheBytes(rows);
  if (bytes > spare_bytes_) {
    throw UserError(
        "the model and its key-value cache need {}, and a rank may use {}; lower --beam, "
        "train.microbatch_tokens or train.microbatches",
        FormatBytes(allowed_bytes_ - spare_bytes_ + bytes), FormatBytes(allowed_bytes_));
  }
  for (const auto& batch : batches_) batch->Reserve(rows);
}

void Decoder::Run(const Work& work) {
  SearchBatch& batch = *busy_[work.microbatch];
  stages_.Decode(work, batch.batch(), batch.decoding());
}

void Decoder::Pass() {
  for (SearchBatch* batch : busy_) batch->Upload();
  executor_->Run(*this, static_cast<int>(busy_.size()));
  for (SearchBatch* batch : busy_) batch->Download();
  rank_.transport.Finish();
  for (SearchBatch* batch : busy_) {
    batch->Advance(rank_.world.AllGather(batch->OwnChoices(), "the next tokens"));
  }
}

// Sentences of one length end at about the same time, so they share a batch.
std::vector<Completion> Decoder::Complete(std::span<const Prompt> prompts) {
  if (prompts.empty()) return {};
  rank_.world.Together([&] { ReserveCaches(prompts); }, "the key-value cache to be allocated");
  std::vector<size_t> order(prompts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return prompts[i].source.size(); });
  std::vector<Completion> results(prompts.size());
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
  if (std::ranges::all_of(results, &Completion::finite)) return results;
  throw SharedError("the model's output is not finite; choose an earlier one with --checkpoint",
                    /*bad_input=*/false);
}

}  // namespace deeppipe
