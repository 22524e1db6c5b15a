#include "study/sweep/points.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "data/corpus_list.h"
#include "engine/device.h"
#include "engine/input.h"
#include "engine/planning/costs.h"
#include "engine/planning/packing.h"
#include "model/config.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "runtime/random.h"
#include "store/checkpoint_list.h"
#include "study/sweep/lists.h"
#include "study/sweep/shapes.h"
#include "study/sweep/sweep_checks.h"
#include "train/optimizer/learning_rate.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxPlanBytes = int64_t{1} << 28;

std::string PlanTextOf(const proto::Config& config) {
  return config.pipeline().plan().empty() ? "" : ReadFile(config.pipeline().plan(), kMaxPlanBytes);
}

// A list replaces the one beneath it, where a merge would add to it.
proto::Config Overlaid(proto::Config base, const proto::Config& over) {
  if (!over.train().data_weights().empty()) base.mutable_train()->clear_data_weights();
  if (!over.pipeline().partition().empty()) base.mutable_pipeline()->clear_partition();
  if (!over.pipeline().head_slices().empty()) base.mutable_pipeline()->clear_head_slices();
  base.MergeFrom(over);
  return base;
}

void ResolveStart(const fs::path& folder, proto::Config& config) {
  if (config.train().init_from().empty()) return;
  config.mutable_train()->set_init_from(absolute(folder / config.train().init_from()));
}

void SettleTiming(const proto::Study& study, Point& point) {
  proto::TrainConfig& train = *point.config.mutable_train();
  if (train.has_steps()) point.run_steps = train.steps();
  // That has given the model's shape, and its weights make no difference to a time.
  train.clear_init_from();
  train.set_steps(study.warmup_steps() + study.steps());
  train.set_save(false);
  train.set_validate_every(0);
}

void SettleTraining(const std::string& data, bool on_gpu, Point& point) {
  if (data.empty() || data == kSynthetic)
    throw UserError("it trains, and so needs a prepared corpus; give `data`, or --data");
  const Input input = DescribeInput(point.config, data, on_gpu);
  proto::Config& config = point.config = input.config;
  if (!input.corpus.valid)
    throw UserError("{} has no validation text to judge it by; prepare that with --valid", data);
  if (config.train().validate_every() == 0 ||
      (config.train().has_steps() && config.train().steps() == 0)) {
    throw UserError("it must train and validate; set train.steps and train.validate_every above 0");
  }
  proto::OptimizerConfig& optimizer = *config.mutable_optimizer();
  if (!optimizer.has_lr()) optimizer.set_lr(DefaultRate(config.model()));
  if (!optimizer.has_warmup_steps()) optimizer.set_warmup_steps(DefaultWarmup(config));
  const Packing packing = MeasurePacking(config, input.corpus);
  point.flops_per_token = packing.flops / packing.target_tokens;

  std::string weights;
  if (const std::string& start = config.train().init_from(); !start.empty())
    weights = StoredRun(Choose({start}, {})).manifest().SerializeAsString();
  point.inputs = KeyOf(fmt::format(
      "{}\n{}\n{}\n{}\n{}\n{}", ToText(input.corpus.info), input.corpus.valid_fingerprint,
      input.corpus.valid_bytes, KeyOf(input.corpus.spm_model), KeyOf(weights), PlanTextOf(config)));
}

void FindTutors(SweepPoints& swept) {
  const int most = swept.sweep.tune_depth();
  std::map<std::string, size_t> deepest;  // By series.
  for (size_t i = 0; i < swept.points.size(); ++i) {
    const Point& point = swept.points[i];
    if (DepthOf(point.config) > most) continue;
    size_t& chosen = deepest.try_emplace(point.series, i).first->second;
    if (DepthOf(point.config) > DepthOf(swept.points[chosen].config)) chosen = i;
  }
  for (Point& point : swept.points) {
    if (DepthOf(point.config) <= most) continue;
    if (!deepest.contains(point.series))
      throw UserError("no `depth` is at most tune_depth: {}; list one", most);
    point.tutor = deepest.at(point.series);
  }
}

SweepPoints Expand(const proto::Study& study, const proto::Sweep& sweep, const fs::path& folder) {
  SweepPoints swept = {.sweep = sweep};
  if (sweep.has_cluster()) swept.cluster = ReadCluster(folder / sweep.cluster());
  CheckSweep(swept);
  const proto::Config keys = Overlaid(study.base(), sweep.base());
  // The job that is priced is the one that would train here.
  const bool on_gpu =
      swept.cluster && !sweep.train()
          ? OnGpu(*swept.cluster)
          : GpuUseOf(keys.runtime()) != GpuUse::kNever && !FindCudaDevices().bus_ids.empty();
  const std::string data = study.has_data() ? study.data() : "";
  const auto describe = [&](proto::Config config) {
    ResolveStart(folder, config);
    // A rank is one device, so that more ranks mean more compute.
    if (config.runtime().threads() == 0) config.mutable_runtime()->set_threads(1);
    return DescribeInput(config, data, on_gpu);
  };
  const Input input = describe(keys);
  const auto settle = [&](proto::Config config) { return describe(std::move(config)).config; };
  ListPoints({keys, input.config, settle}, folder, swept);

  const std::string shared =
      fmt::format("{}\n{}\n{}\n{}", sweep.name(), study.warmup_steps(), ToText(input.corpus.info),
                  swept.cluster ? ToText(*swept.cluster) : "") +
      (sweep.best_split() ? "best split" : "");
  for (Point& point : swept.points) {
    CheckModel(point.config.model());
    if (swept.trains()) SettleTraining(data, on_gpu, point);
    if (!sweep.train()) SettleTiming(study, point);
    if (point.series.empty())
      point.series =
          sweep.train() || sweep.norm_size() > 0 ? point.config.model().norm() : point.schedule;
    point.key = KeyOf(fmt::format("{}\n{}\n{}\n{}", shared, point.ranks, ToText(point.config),
                                  PlanTextOf(point.config)));
  }
  if (sweep.has_tune_depth()) FindTutors(swept);
  return swept;
}

}  // namespace

bool Point::NamesSchedule() const {
  return config.pipeline().plan().empty() && schedule != WordOf(proto::PipelineConfig::AUTO);
}

proto::Config Point::config_used() const {
  proto::Config used = config;
  if (!result || !result->has_replicas()) return used;
  used.mutable_pipeline()->set_data_parallel(result->replicas());
  used.mutable_train()->set_microbatches(result->microbatches());
  used.mutable_train()->set_microbatch_tokens(result->microbatch_tokens());
  return used;
}

proto::Sweep::Hold SweepPoints::hold() const { return ChoiceOf<proto::Sweep::Hold>(sweep.hold()); }

std::string KeyOf(std::string_view identity) {
  return fmt::format("{:016x}", StreamNamed(identity));
}

StudyPoints ReadStudy(const fs::path& file, const std::string& data) {
  StudyPoints listed;
  proto::Study& study = listed.study;
  MergeTextFile(file, study);
  if (study.sweeps().empty()) {
    throw UserError("{} has no `sweeps`; add one, such as sweeps {{ depth: [12, 100] ranks: 2 }}",
                    file.string());
  }
  const fs::path home = data.empty() ? file.parent_path() : fs::path();
  if (!data.empty()) study.set_data(data);
  if (study.data() == kSynthetic) {
    RefuseCorpusNamedSynthetic(home);
  } else {
    std::vector<std::string> folders = FoldersOf(study.data(), home);
    for (std::string& folder : folders) folder = home / folder;
    study.set_data(fmt::format("{}", fmt::join(folders, ",")));
  }
  int64_t points = 0;
  for (proto::Sweep sweep : study.sweeps()) {
    if (sweep.name().empty()) sweep.set_name(fmt::format("Sweep {}", listed.sweeps.size() + 1));
    try {
      listed.sweeps.push_back(Expand(study, sweep, file.parent_path()));
      points += std::ssize(listed.sweeps.back().points) * std::max(1, sweep.lr_size()) *
                std::max(1, sweep.seed_size());
      if (points > kMaxPoints) throw UserError("the study passes {} points; split it", kMaxPoints);
    } catch (const UserError& error) {
      throw UserError("{}, sweep \"{}\": {}", file.string(), sweep.name(), error.what());
    }
  }
  return listed;
}

}  // namespace deeppipe
