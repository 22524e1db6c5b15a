#include "engine/evaluator.h"

#include "data/batching/batcher.h"

namespace deeppipe {

Evaluator::Evaluator(Engine& engine)
    : rank_(engine.rank()),
      stages_(engine.stages()),
      last_stack_(engine.spec().last_stack()),
      executor_(engine.MakeExecutor(engine.forward_plan())),
      feed_(engine.MakeFeed()) {}

void Evaluator::Run(const Examples& examples, FunctionRef<void(const Losses&)> each) {
  OrderedBatcher batcher(examples, feed_->shape());
  const Replica replica = rank_.place.replica;
  std::vector<double> entries;  // For each example: its loss, its nll and its tokens.
  for (auto step = batcher.Next(); !step.empty(); step = batcher.Next()) {
    feed_->Pack(step, 0);
    FeedRunner runner(stages_, {*feed_});
    executor_->Run(runner, feed_->count());
    rank_.transport.Finish();

    entries.clear();
    for (int number = 0; number < std::ssize(step); ++number) {
      const bool own = stages_.has_head() && number % replica.count == replica.index;
      const int local = number / replica.count;
      for (size_t i = 0; i < step[number].lengths.size(); ++i) {
        Losses losses;
        if (own) {
          const BatchSide& side = feed_->batch(local).side(last_stack_);
          losses = feed_->SumLosses(local, side.sentences[i]);
        }
        entries.insert(entries.end(),
                       {losses.loss, losses.nll, static_cast<double>(losses.tokens)});
      }
    }
    rank_.world.Merge(entries, "the losses of a forward pass");
    for (size_t i = 0; i < entries.size(); i += 3) {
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
