#include "engine/planning/split_search.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/input.h"
#include "engine/planning/packing.h"
#include "model/config.h"
#include "parallel/schedule/search/layout_search.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

struct Candidate {
  proto::Config config;
  ModelSpec spec;
  proto::Sequences sequences;
  StepOutlook outlook;

  Job JobLike(Job job) const {
    return {config, spec, job.resources, job.purpose, sequences, job.longest_validated};
  }
};

// Sizes that give a step the same capacity, and at which no more examples are too long. Those below
// a window are its slices.
std::vector<int> SizesOf(const SplitSearch& search) {
  constexpr int kLeast = 256;
  constexpr int kMost = 1 << 16;
  constexpr int kMostMicrobatches = 1 << 14;
  const proto::TrainConfig& train = search.job.config.train();
  const int own = train.microbatch_tokens();
  const int64_t step = int64_t{own} * train.microbatches();
  const int longest = LongestSequence(search.corpus, train);
  std::vector<int> sizes = {own};
  if (!search.sizes) return sizes;
  const auto add = [&](int size) {
    if (size != own && step / size <= kMostMicrobatches) sizes.push_back(size);
  };
  const int whole = BatchShapeOf(train).tokens;
  add(whole);
  for (int size = whole; size % 2 == 0 && size / 2 >= std::max(kLeast, longest); size /= 2) {
    add(size / 2);
  }
  for (int size = 2 * whole; size <= kMost && step % size == 0; size *= 2) add(size);
  if (!CanBeSliced(search.job.config, search.corpus) || step % longest != 0) return sizes;
  for (int size = longest; size % 2 == 0 && size / 2 >= kLeast; size /= 2) add(size / 2);
  return sizes;
}

std::vector<Candidate> ListCandidates(const SplitSearch& search) {
  const Job& job = search.job;
  const proto::TrainConfig& train = job.config.train();
  std::vector<Candidate> candidates;
  if (WhyNotSplit(job.config, search.corpus)) return candidates;
  for (const int size : SizesOf(search)) {
    Candidate one = {job.config, job.spec};
    proto::PipelineConfig& pipeline = *one.config.mutable_pipeline();
    const auto microbatches =
        static_cast<int>(int64_t{train.microbatch_tokens()} * train.microbatches() / size);
    one.config.mutable_train()->set_microbatch_tokens(one.spec.capacity = size);
    one.config.mutable_train()->set_microbatches(microbatches);
    one.spec.window_slices = WindowSlices(one.config.train());
    const int windows = microbatches / one.spec.window_slices;
    one.sequences = MeasurePacking(one.config, search.corpus).sequences;
    // Long sequences fill micro-batches of another size unequally, and that would be another step.
    constexpr double kSameTokens = 0.05;
    if (std::abs(one.sequences.target_fill() / job.sequences.target_fill() - 1) > kSameTokens)
      continue;
    for (int replicas = 1; replicas <= std::min(job.resources.world_size, windows); ++replicas) {
      const bool is_own =
          size == train.microbatch_tokens() && replicas == job.config.pipeline().data_parallel();
      if (is_own || job.resources.world_size % replicas != 0) continue;
      pipeline.set_data_parallel(replicas);
      try {
        CheckLayout(one.config, job.resources.world_size);
      } catch (const UserError&) {
        continue;  // The model or the user's keys cannot fill these ranks.
      }
      const Job other = one.JobLike(job);
      const JobPlan described = PlaceJob(other, search.cluster);
      one.outlook = OutlookOf(described.chain, described.machines, pipeline, other.microbatches());
      if (one.outlook.least_seconds < search.to_beat) candidates.push_back(one);
    }
  }
  return candidates;
}

}  // namespace

std::optional<std::string_view> WhyNotSplit(const proto::Config& config, const Corpus& corpus) {
  constexpr double kNearlyAll = 0.9;
  if (!config.pipeline().plan().empty())
    return "pipeline.plan fixes the ranks and the micro-batches";
  const double examples = MeasurePacking(config, corpus).examples * config.train().microbatches();
  if (examples < kNearlyAll * static_cast<double>(corpus.train->size())) return std::nullopt;
  return "one step holds the whole corpus";
}

std::string Split::KeysBeside(const proto::Config& other) const {
  std::vector<std::string> keys;
  const auto add = [&](std::string_view key, int value, int before) {
    if (value != before) keys.push_back(fmt::format("{}={}", key, value));
  };
  add("pipeline.data_parallel", config.pipeline().data_parallel(),
      other.pipeline().data_parallel());
  add("train.microbatch_tokens", config.train().microbatch_tokens(),
      other.train().microbatch_tokens());
  add("train.microbatches", config.train().microbatches(), other.train().microbatches());
  return fmt::format("{}", fmt::join(keys, " "));
}

std::optional<Split> FindFasterSplit(const SplitSearch& search,
                                     FunctionRef<double(const Job&)> step_seconds) {
  std::vector<Candidate> candidates = ListCandidates(search);
  std::ranges::stable_sort(candidates, {},
                           [](const Candidate& one) { return one.outlook.likely_seconds; });
  std::optional<Split> best;
  double to_beat = search.to_beat;
  int plans = 0;
  for (const Candidate& one : candidates) {
    if (one.outlook.least_seconds >= to_beat) continue;
    if (plans++ == search.most_plans) break;
    try {
      const double seconds = step_seconds(one.JobLike(search.job));
      if (seconds >= to_beat) continue;
      to_beat = seconds;
      best = {one.config, seconds};
    } catch (const UserError&) {
      continue;  // It does not fit.
    }
  }
  return best;
}

}  // namespace deeppipe
