#include "train/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "parallel/planner.h"
#include "runtime/files.h"
#include "train/messages.h"
#include "train/model_chain.h"

namespace deeppipe {
namespace {

std::string FormatDuration(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(seconds + 0.5, 1e12));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

// "0-249 + head", with layers counted through both stacks.
std::string DescribeStage(const ModelSpec& spec, Range units) {
  const int last_layer = std::min(units.end(), spec.depth.total()) - 1;
  if (last_layer < units.first) return "head";
  const std::string layers = last_layer == units.first
                                 ? std::to_string(last_layer)
                                 : fmt::format("{}-{}", units.first, last_layer);
  return units.end() == spec.units() ? layers + " + head" : layers;
}

std::string DescribeValidation(const Validation& valid) {
  std::string text = fmt::format("  valid nll {:.4f}", valid.nll);
  if (valid.nll_baseline) text += fmt::format(" (piece counts {:.4f})", *valid.nll_baseline);
  if (valid.source_gain) text += fmt::format("  source gain {:.4f}", *valid.source_gain);
  return text;
}

void PrintModel(const Session& session, int64_t parameters) {
  const ModelSpec& spec = session.spec();
  Say(session.world(), "model     {}+{} layers, {}/{}/{}, {}, {} pieces, {} parameters, {}",
      spec.depth.encoder, spec.depth.decoder, spec.hidden, spec.ffn, spec.heads,
      session.config().model().norm(), spec.vocabulary, parameters,
      session.config().train().precision());
  for (const Stack stack : {Stack::kEncoder, Stack::kDecoder}) {
    if (spec.depth.of(stack) == 0) continue;
    Say(session.world(), "{}   alpha {:.4f}, beta {:.5f}", NameOf(stack), spec.norm(stack).alpha,
        spec.norm(stack).beta);
  }
}

}  // namespace

void PrintLayout(const Session& session) {
  World& world = session.world();
  const RankPlace& place = session.place();
  const proto::Plan& plan = session.plan();
  const ParameterLayout& layout = session.stages().layout();

  std::vector<double> counts(world.size());
  counts[world.rank()] = static_cast<double>(layout.parameter_count());
  world.Merge(counts, "the parameters to be counted");
  PrintModel(session, CountParameters(session.spec()));

  const proto::TrainConfig& train = session.config().train();
  Say(world, "layout    {}, {} stage(s) on {} rank(s){}{}, {} micro-batches of {} tokens",
      plan.schedule(), plan.stages_size(), place.ranks,
      place.replica.count > 1 ? fmt::format(" x {} replicas", place.replica.count) : "",
      plan.recompute() ? ", recomputing" : "", train.microbatches(), train.microbatch_tokens());
  const std::vector<RankMemory> memory = PlannedMemory(session.chain(), plan);
  const std::vector<Range> units = UnitsOfStages(plan);
  for (int position = 0; position < world.size(); ++position) {
    const int rank = place.world_ranks[position];
    std::vector<std::string> stages;
    for (int stage = 0; stage < plan.stages_size(); ++stage) {
      if (plan.stages(stage).rank() != position % place.ranks) continue;
      stages.push_back(DescribeStage(session.spec(), units[stage]));
    }
    Say(world, "rank {:<4} {}, {}: {:.0f} parameters, {} of memory, layers {}", rank,
        world.host(rank), session.device().descriptions[rank], counts[rank],
        FormatBytes(memory[position % place.ranks].total()), fmt::join(stages, ", "));
  }
}

ProgressLine::ProgressLine() : terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressLine::Update(const StepMetrics& metrics, int64_t total_steps) {
  using std::chrono_literals::operator""ms;
  ++steps_;
  tokens_ += metrics.target_tokens;
  seconds_ += metrics.step_seconds;
  bubbles_ += metrics.bubble;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_print_ && metrics.step < total_steps && !metrics.validation) return;
  next_print_ = now + (terminal_ ? 200ms : 5000ms);

  const auto steps = static_cast<double>(steps_);
  const std::string line = fmt::format(
      "step {}/{}  loss {:.4f}  {:.0f} tokens/s  bubble {:.1f}%  {} left{}", metrics.step,
      total_steps, metrics.loss, static_cast<double>(tokens_) / seconds_, 100 * bubbles_ / steps,
      FormatDuration(static_cast<double>(total_steps - metrics.step) * seconds_ / steps),
      metrics.validation ? DescribeValidation(*metrics.validation) : "");
  fmt::print(stderr, "{}{}{}", terminal_ ? "\r\x1b[K" : "", line, terminal_ ? "" : "\n");
  open_ = terminal_;
  if (metrics.validation) End();
  steps_ = tokens_ = 0;
  seconds_ = bubbles_ = 0;
}

void ProgressLine::End() {
  if (std::exchange(open_, false)) fmt::print(stderr, "\n");
}

}  // namespace deeppipe
