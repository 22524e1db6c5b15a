#include "engine/evaluator.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "data/batching/batcher.h"

namespace deeppipe {

Evaluator::Evaluator(Engine& engine, std::function<bool()> stop_requested)
    : rank_(engine.rank()),
      stages_(engine.evaluation().stages),
      stop_requested_(std::move(stop_requested)),
      executor_(engine.MakeExecutor(engine.evaluation().plan)),
      feed_(engine.MakeFeed(engine.evaluation().spec)) {}

void Evaluator::Run(const Examples& examples, FunctionRef<void(const Losses&)> each) {
  World& world = rank_.world;
  std::optional<OrderedBatcher> batcher;
  const Replica replica = rank_.place.replica;
  // For each example: its loss, its nll and its tokens. Then, for each rank, whether it would stop.
  std::vector<double> entries;
  while (true) {
    std::span<const Microbatch> step;
    world.Together(
        [&] {
          if (!batcher) batcher.emplace(examples, feed_->shape());
          step = batcher->Next();
        },
        "the text to evaluate");
    if (step.empty()) return;
    feed_->Pack(step, 0);
    FeedRunner runner(stages_, {*feed_});
    executor_->Run(runner, feed_->present());
    rank_.transport.Finish();

    entries.clear();
    for (int number = 0; number < std::ssize(step); ++number) {
      const bool own = stages_.has_losses() && number % replica.count == replica.index;
      const int local = number / replica.count;
      RowSpan rows = {};
      for (const ExampleLengths& lengths : step[number].lengths) {
        rows = {rows.first + rows.length, lengths.target};
        const Losses losses = own ? feed_->SumLosses(local, rows) : Losses{};
        entries.insert(entries.end(),
                       {losses.loss, losses.nll, static_cast<double>(losses.tokens)});
      }
    }
    const size_t stops = entries.size();
    entries.resize(stops + world.size());
    entries[stops + world.rank()] = stop_requested_ && stop_requested_() ? 1 : 0;
    world.Merge(entries, "the losses of a forward pass");
    if (std::ranges::max(std::span(entries).subspan(stops)) > 0) throw EvaluationStopped();
    for (size_t i = 0; i < stops; i += 3) {
      each({entries[i], entries[i + 1], static_cast<int64_t>(entries[i + 2])});
    }
  }
}

Losses Evaluator::Total(const Examples& examples) {
  Losses total;
  Run(examples, [&](const Losses& losses) {
    total.loss += losses.loss;
    total.nll += losses.nll;
    total.tokens += losses.tokens;
  });
  return total;
}

}  // namespace deeppipe
