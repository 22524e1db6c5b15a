#include "train/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/error.h"
#include "train/optimizer/learning_rate.h"

namespace deeppipe {
namespace {

// The parts of the one message that ends a step. Each entry has one writer.
struct ReportView {
  std::span<double> squares;  // By global segment.
  std::span<double> losses;   // By micro-batch, or by window if those are slices.
  std::span<double> nlls;
  std::span<double> busy_seconds;  // By rank, as are the rest.
  std::span<double> phase_seconds;
  std::span<double> peak_flops;
  std::span<double> memory_bytes;
  std::span<double> stops;
  std::span<double> saves;
  std::span<double> files_written;

  // Sizes `report`, which allocates only the first time.
  static ReportView Bind(std::vector<double>& report, size_t segments, size_t microbatches,
                         size_t ranks) {
    report.resize(segments + 2 * microbatches + 7 * ranks);
    std::span<double> rest = report;
    const auto take = [&](size_t count) {
      return std::exchange(rest, rest.subspan(count)).first(count);
    };
    return {take(segments), take(microbatches), take(microbatches), take(ranks), take(ranks),
            take(ranks),    take(ranks),        take(ranks),        take(ranks), take(ranks)};
  }
};

// In order, so that it does not depend on the layout.
double Sum(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

void RequireMostFit(const Batcher& batcher, const Examples& examples,
                    const proto::TrainConfig& train) {
  if (2 * batcher.skipped() <= examples.size()) return;
  throw UserError(
      "{} of the {} training pairs are longer than train.microbatch_tokens={}, and would be "
      "skipped; "
      "raise it to {}",
      batcher.skipped(), examples.size(), train.microbatch_tokens(), examples.LengthBound());
}

}  // namespace

Trainer::Trainer(Engine& engine, const TrainingInput& input, Optimizer& optimizer,
                 proto::Progress progress)
    : rank_(engine.rank()),
      device_(engine.device()),
      stages_(engine.stages()),
      config_(input.config),
      mixture_(input.corpus.mixture()),
      mode_(engine.job().plan.recompute() ? Mode::kRecompute : Mode::kTrain),
      own_peak_flops_(engine.peak_flops()),
      optimizer_(optimizer),
      progress_(std::move(progress)) {
  const proto::TrainConfig& train = config_.train();
  const Examples& examples = input.examples();
  // The losses so far say nothing of other text.
  if (input.remixed) {
    progress_.clear_stall();
    progress_.mutable_sound_loss()->clear_nll();
  }
  rank_.world.Together(
      [&] {
        batcher_ = MakeBatcher(examples, BatchShapeOf(train), train.seed(), input.cursor);
        if (mixture_ != nullptr) StoreCursor();
        RequireMostFit(*batcher_, examples, train);
        // To count the steps is to pack every epoch, so only the schedule that needs it waits for
        // that.
        estimates_total_ = train.has_epochs() && !NeedsTotalSteps(config_.optimizer());
        first_epochs_ = batcher_->epochs_done();
        total_steps_ = CountSteps();
        SetSchedule(input.resumed.value_or(config_).optimizer(), config_.optimizer(), total_steps_,
                    progress_);
        feeds_ = {engine.MakeFeed(engine.spec()), engine.MakeFeed(engine.spec())};
        Prefetch(progress_.step() + 1);
      },
      "the first batch");
  executor_ = engine.MakeExecutor(engine.job().plan, [&](const proto::Action& transfer) {
    return optimizer.MemoryOf(transfer);
  });
  FeedRunner runner(stages_, {*feeds_[(progress_.step() + 1) % 2], mode_});
  rank_.world.Together([&] { executor_->Rehearse(runner); }, "the graphs");
  ReportView::Bind(report_, optimizer_.total_segments(), config_.train().microbatches(),
                   rank_.world.size());
  metrics_.busy_seconds.resize(rank_.world.size());
}

int64_t Trainer::CountSteps() const {
  const proto::TrainConfig& train = config_.train();
  if (!train.has_epochs()) return train.steps();
  if (estimates_total_) return first_step_ + (batcher_->cursor().epoch < train.epochs() ? 1 : 0);
  const int64_t total = first_step_ + batcher_->StepsUntil(train.epochs());
  if (train.skip_data_at() <= first_step_ || train.skip_data_at() > total) return total;
  return std::max(total - train.skip_data_steps(), train.skip_data_at());
}

void Trainer::Prefetch(int64_t step) {
  if (step == config_.train().skip_data_at()) {
    for (int64_t i = 0; i < config_.train().skip_data_steps(); ++i) batcher_->Next();
  }
  feeds_[step % 2]->Pack(batcher_->Next(), step);
  const std::span<const int64_t> parts = batcher_->tokens_by_part();
  tokens_by_data_[step % 2].assign(parts.begin(), parts.end());
  if (parts.empty()) tokens_by_data_[step % 2].push_back(feeds_[step % 2]->target_tokens());
  if (!estimates_total_ || step > total_steps_) return;
  const double done = batcher_->epochs_done();
  const double left = std::max(0.0, static_cast<double>(config_.train().epochs()) - done);
  const double steps_per_epoch = static_cast<double>(step - first_step_) / (done - first_epochs_);
  total_steps_ = step + static_cast<int64_t>(std::ceil(left * steps_per_epoch));
}

void Trainer::StoreCursor() {
  const DataCursor cursor = batcher_->cursor();
  progress_.set_epoch(cursor.epoch);
  progress_.set_position(cursor.position);
  progress_.clear_data();
  for (size_t i = 0; i < cursor.parts.size(); ++i) {
    proto::DataPlace& place = *progress_.add_data();
    place.set_train_fingerprint(mixture_->parts()[i].fingerprint);
    place.set_share(mixture_->parts()[i].share);
    place.set_epoch(cursor.parts[i].epoch);
    place.set_position(cursor.parts[i].position);
    place.set_owed(cursor.parts[i].owed);
  }
}

std::span<const double> Trainer::squares() const {
  return std::span(report_).first(optimizer_.total_segments());
}

void Trainer::Report(const Feed& feed, const ControlFlags& flags) {
  std::ranges::fill(report_, 0);
  const ReportView report = ReportView::Bind(report_, optimizer_.total_segments(),
                                             config_.train().microbatches(), rank_.world.size());
  optimizer_.ReadSquares(report.squares);
  for (int i = 0; i < feed.windows() && stages_.has_losses(); ++i) {
    const Losses losses = feed.SumLosses(i, {0, feed.shape().tokens});
    report.losses[rank_.place.replica.Global(i)] = losses.loss;
    report.nlls[rank_.place.replica.Global(i)] = losses.nll;
  }
  const int rank = rank_.world.rank();
  const PipelineTimes times = executor_->Times();
  report.busy_seconds[rank] = times.busy_seconds;
  report.phase_seconds[rank] = times.phase_seconds;
  report.peak_flops[rank] = own_peak_flops_;
  report.memory_bytes[rank] = static_cast<double>(device_.UsedBytes());
  report.stops[rank] = data_fault_.empty() ? flags.stop : 1;
  report.saves[rank] = flags.save;
  report.files_written[rank] = flags.file_written;
  rank_.world.Merge(report_, "the step's gradient norm");
}

void Trainer::Summarise(const Feed& feed) {
  const ReportView report = ReportView::Bind(report_, optimizer_.total_segments(),
                                             config_.train().microbatches(), rank_.world.size());
  const auto tokens = std::max(1.0, static_cast<double>(feed.target_tokens()));
  metrics_.loss = Sum(report.losses) / tokens;
  metrics_.nll = Sum(report.nlls) / tokens;
  metrics_.grad_norm = std::sqrt(Sum(report.squares));
  metrics_.skipped = !std::isfinite(metrics_.grad_norm);
  metrics_.source_tokens = feed.source_tokens();
  metrics_.target_tokens = feed.target_tokens();
  std::ranges::copy(report.busy_seconds, metrics_.busy_seconds.begin());
  metrics_.bubble =
      1 - Sum(report.busy_seconds) / (rank_.world.size() * std::ranges::max(report.phase_seconds));
  metrics_.memory_bytes = static_cast<int64_t>(std::ranges::max(report.memory_bytes));
  peak_flops_ = Sum(report.peak_flops);
  const auto bad = std::ranges::find_if(report.losses, [](double x) { return !std::isfinite(x); });
  bad_microbatch_ = bad == report.losses.end() ? -1 : static_cast<int>(bad - report.losses.begin());
  flags_ = {static_cast<int>(Sum(report.stops)), static_cast<int>(Sum(report.saves)),
            static_cast<int>(Sum(report.files_written))};
}

const StepMetrics& Trainer::Step(const StepHooks& hooks) {
  const auto start = std::chrono::steady_clock::now();
  const int64_t step = progress_.step() + 1;
  const Feed& feed = *feeds_[step % 2];
  metrics_.step = step;
  metrics_.epoch = progress_.epoch() + 1;
  metrics_.lr = NextRate(config_.optimizer(), progress_);

  FeedRunner runner(stages_, {feed, mode_});
  executor_->Run(runner, feed.present());
  optimizer_.ReduceGradients(*executor_);

  // A GPU is still busy with all of the above.
  progress_.set_step(step);
  StoreCursor();
  metrics_.tokens_by_data = tokens_by_data_[step % 2];
  try {
    Prefetch(step + 1);
  } catch (const UserError& error) {
    data_fault_ = error.what();
  }
  rank_.transport.Finish();

  Report(feed, hooks.flags());
  Summarise(feed);
  hooks.on_gradients();
  // A step that has only prompts has nothing to learn from.
  const bool skip = metrics_.skipped || feed.target_tokens() == 0;
  optimizer_.Apply({metrics_.lr, metrics_.grad_norm, progress_.updates() + 1, skip}, *executor_);
  if (!skip) progress_.set_updates(progress_.updates() + 1);
  metrics_.step_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  metrics_.mfu = feed.flops() / (peak_flops_ * metrics_.step_seconds);
  return metrics_;
}

}  // namespace deeppipe
