#include "train/report/introduction.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/batching/mixture_batcher.h"
#include "data/documents/windows.h"
#include "engine/messages.h"
#include "model/description.h"
#include "parallel/planner.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

std::string FromTo(Range range) {
  return range.count == 1 ? std::to_string(range.first)
                          : fmt::format("{}-{}", range.first, range.end() - 1);
}

// "0-249 + head", with layers counted through both stacks.
std::string DescribeStage(const ModelSpec& spec, Range units) {
  const Range layers = spec.layer_units().PartIn(units);
  const Range slices = spec.slice_units().PartIn(units);
  if (slices.count == 0) return layers.count == 0 ? "the embedding" : "layers " + FromTo(layers);
  const std::string head = slices.count == spec.slices() ? "head" : "head slices " + FromTo(slices);
  return layers.count == 0 ? head : "layers " + FromTo(layers) + " + " + head;
}

void PrintModel(const World& world, const ModelSpec& spec, const std::string& norm) {
  Say(world, "model     {}+{} layers, {}, {}{}, {} pieces, {} parameters, {}", spec.depth.encoder,
      spec.depth.decoder, spec.ShapeText(), spec.block.rotary ? "llama, " : "", norm,
      spec.vocabulary, CountParameters(spec), spec.PrecisionWord());
  for (const Stack stack : kStacks) {
    if (spec.depth.of(stack) == 0) continue;
    Say(world, "{}   alpha {:.4f}, beta {:.5f}", NameOf(stack), spec.scheme(stack).alpha,
        spec.scheme(stack).beta);
  }
}

void PrintRates(const World& world, const ModelSpec& spec,
                const proto::OptimizerConfig& optimizer) {
  Say(world, "rate      {:.3g}, {}, after {} steps of warm-up{}", optimizer.lr(),
      optimizer.schedule(), optimizer.warmup_steps(), spec.muon ? ", with Muon" : "");
  for (const Stack stack : kStacks) {
    if (spec.depth.of(stack) == 0 || RateScale(spec, stack, Reach::kStream) == 1) continue;
    Say(world,
        "          the {}'s value, output and feed-forward matrices train at {:.3g} of that, and "
        "its gains at {:.3g}, under optimizer.depth_scaled_lr",
        NameOf(stack), RateScale(spec, stack, Reach::kBranch),
        RateScale(spec, stack, Reach::kStream));
  }
}

void PrintLayout(Engine& engine, const proto::Config& config) {
  World& world = engine.rank().world;
  const RankPlace& place = engine.rank().place;
  const proto::Plan& plan = engine.job().plan;
  const TensorTable& table = engine.stages().weights().table();

  std::vector<double> counts(world.size());
  counts[world.rank()] = static_cast<double>(table.parameter_count());
  world.Merge(counts, "the parameters to be counted");
  PrintModel(world, engine.spec(), config.model().norm());
  PrintRates(world, engine.spec(), config.optimizer());

  const proto::TrainConfig& train = config.train();
  Say(world, "layout    {}, {} stage(s) on {} rank(s){}{}, {}", plan.schedule(), plan.stages_size(),
      place.ranks,
      place.replica.count > 1 ? fmt::format(" x {} replicas", place.replica.count) : "",
      plan.recompute() ? ", recomputing" : "", DescribeStep(train));
  const std::vector<RankMemory> memory = PlannedMemory(engine.job().chain, plan);
  const std::vector<Range> units = UnitsOfStages(plan);
  for (int position = 0; position < world.size(); ++position) {
    const int rank = place.world_ranks[position];
    std::vector<std::string> stages;
    for (int stage = 0; stage < plan.stages_size(); ++stage) {
      if (plan.stages(stage).rank() != position % place.ranks) continue;
      stages.push_back(DescribeStage(engine.spec(), units[stage]));
    }
    Say(world, "rank {:<4} {}, {}: {:.0f} parameters, {} of memory, {}", rank, world.host(rank),
        engine.device().descriptions[rank], counts[rank],
        FormatBytes(memory[position % place.ranks].total()), fmt::join(stages, ", "));
  }
}

// The batcher is already a step ahead.
void PrintMixture(const World& world, const TrainingInput& input, const Trainer& trainer) {
  const auto* batcher = dynamic_cast<const MixtureBatcher*>(&trainer.batcher());
  if (batcher == nullptr || !world.is_coordinator()) return;
  const int64_t last = std::max(trainer.total_steps(), trainer.first_step());
  const std::vector<double> epochs = batcher->EpochsAfter(last - trainer.first_step() - 1);
  for (size_t i = 0; i < epochs.size(); ++i) {
    const Mixture::Part& part = input.corpus.mixture()->parts()[i];
    Say(world,
        "data      {} gives {:.3g}% of the tokens, and has had about {:.3g} epochs by step {}",
        part.name, 100 * part.share, std::max(0.0, epochs[i]), last);
  }
}

void WarnOfCutAnswers(const World& world, const TrainingInput& input) {
  int64_t cut = 0;
  for (const SharedExamples part : SharesOf(*input.corpus.train)) {
    const auto* windows = dynamic_cast<const Windows*>(part.examples);
    if (windows != nullptr && windows->has_prompts()) cut += windows->cut_documents();
  }
  if (cut == 0) return;
  Warn(world,
       "{} document(s) with prompts are longer than train.sequence_tokens={}, so their later "
       "answers do not see how they began; raise that key to keep them whole",
       cut, input.config.train().sequence_tokens());
}

bool ReplicasSpanHosts(const World& world, const RankPlace& place) {
  for (int rank = 0; rank < place.ranks; ++rank) {
    const int last = place.WorldRank(place.replica.count - 1, rank);
    if (world.host(place.WorldRank(0, rank)) != world.host(last)) return true;
  }
  return false;
}

}  // namespace

void Introduce(Engine& engine, const TrainingInput& input, const Trainer& trainer) {
  const World& world = engine.rank().world;
  const proto::TrainConfig& train = input.config.train();
  PrintLayout(engine, input.config);
  PrintMixture(world, input, trainer);
  WarnOfCutAnswers(world, input);
  if (!engine.advice().empty()) Say(world, "faster    {}", engine.advice());
  if (input.counts)
    Say(world, "baseline  piece counts alone give an nll of {:.4f}", input.counts->training_nll());
  if (const int64_t skipped = trainer.batcher().skipped(); skipped > 0) {
    Warn(world,
         "skipping {} training pair(s), or {:.3g}% of them, that are longer than "
         "train.microbatch_tokens={}",
         skipped,
         100.0 * static_cast<double>(skipped) / static_cast<double>(input.examples().size()),
         train.microbatch_tokens());
  }
  if (engine.device().is_gpu && train.microbatch_tokens() < 1024) {
    Warn(world, "train.microbatch_tokens={} leaves most of a GPU idle; try 4096 or more",
         train.microbatch_tokens());
  }
  const std::string warning = engine.rank().transport.ReplicaWarning();
  if (!warning.empty() && ReplicasSpanHosts(world, engine.rank().place)) Warn(world, "{}", warning);
  for (const std::string& clause : input.idle_keys) Warn(world, "{}", clause);
}

void DescribeChanges(const World& world, const proto::Progress& progress,
                     std::span<const KeyChange> changes) {
  for (const KeyChange& change : changes) {
    Say(world, "{} changes from {} to {} at step {}", change.key, change.before, change.after,
        progress.step() + 1);
  }
  if (const int64_t end = progress.ramp().step() + progress.ramp().steps(); end > progress.step()) {
    Say(world, "the schedule has moved, so the rate ramps to its new curve by step {}", end);
  }
}

void NameBest(const World& world, const std::filesystem::path& run,
              const std::optional<proto::Progress>& best, int64_t step) {
  if (!best || best->step() == step) return;
  std::string figures = fmt::format("a validation loss of {:.4f}", best->valid_nll());
  if (best->has_valid_chrf()) figures += fmt::format(", chrF {:.2f}", best->valid_chrf());
  if (best->has_valid_bleu()) figures += fmt::format(", BLEU {:.2f}", best->valid_bleu());
  Say(world, "the best checkpoint is {}, with {}; --checkpoint=best takes it",
      CheckpointPath(run, best->step()).string(), figures);
}

}  // namespace deeppipe
