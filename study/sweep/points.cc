#include "study/sweep/points.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "data/corpus_list.h"
#include "engine/device.h"
#include "engine/input.h"
#include "engine/planning/costs.h"
#include "model/config.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "runtime/random.h"
#include "study/sweep/shapes.h"

namespace deeppipe {
namespace {

constexpr int kMaxPoints = 10'000;

proto::Sweep::Hold HoldOf(const proto::Sweep& sweep) {
  return ChoiceOf<proto::Sweep::Hold>(sweep.hold());
}

int DepthOf(const proto::Config& config) {
  return config.model().encoder_layers() + config.model().decoder_layers();
}

void SetDepth(int depth, proto::Config& config) {
  proto::ModelConfig& model = *config.mutable_model();
  const bool both = model.encoder_layers() > 0 && model.decoder_layers() > 0;
  if (both && depth < 2) throw UserError("an encoder-decoder needs a depth of at least 2");
  const auto share = static_cast<int>(int64_t{depth} * model.encoder_layers() / DepthOf(config));
  model.set_encoder_layers(both ? std::clamp(share, 1, depth - 1) : share);
  model.set_decoder_layers(depth - model.encoder_layers());
}

void CheckHold(const proto::Sweep& sweep) {
  const auto check = [&](proto::Sweep::Hold hold, const char* key, bool given, bool needed) {
    if (given && HoldOf(sweep) != hold)
      throw UserError("`{}` needs hold: \"{}\"", key, WordOf(hold));
    if (!given && needed && HoldOf(sweep) == hold) {
      throw UserError("hold: \"{}\" needs `{}`", WordOf(hold), key);
    }
  };
  check(proto::Sweep::PARAMETERS, "parameters", sweep.has_parameters(), false);
  check(proto::Sweep::LAYERS_PER_RANK, "layers_per_rank", sweep.has_layers_per_rank(), true);
  check(proto::Sweep::MEMORY, "memory_gib", sweep.has_memory_gib(), true);
  if (HoldOf(sweep) == proto::Sweep::PARAMETERS && !sweep.width().empty()) {
    throw UserError("hold: \"parameters\" chooses the width; leave out `width`");
  }
  if (HoldOf(sweep) == proto::Sweep::LAYERS_PER_RANK && !sweep.ranks().empty()) {
    throw UserError("hold: \"layers_per_rank\" chooses the ranks; leave out `ranks`");
  }
  const bool chooses_ranks =
      HoldOf(sweep) == proto::Sweep::LAYERS_PER_RANK || !sweep.ranks().empty();
  if (!sweep.devices().empty() && chooses_ranks) {
    throw UserError("`devices` chooses the ranks, and so does `ranks` or `hold`; leave one out");
  }
  if (sweep.best_split() && sweep.devices().empty()) {
    throw UserError("`best_split` shares out a number of `devices`; list those");
  }
  if (sweep.best_split() &&
      sweep.replicas_size() + sweep.microbatch_tokens_size() + sweep.slice_tokens_size() > 0) {
    throw UserError(
        "`best_split` chooses `replicas`, `microbatch_tokens` and `slice_tokens`; leave those out");
  }
  if (sweep.microbatch_tokens_size() > 0 && sweep.window_size() + sweep.slice_tokens_size() > 0) {
    throw UserError("`window` and `slice_tokens` choose `microbatch_tokens`; leave that out");
  }
}

constexpr std::string_view kSliceAxis = "tokens a slice";

// Changes the size of the micro-batches, and keeps the tokens of a step.
void Resize(int tokens, proto::TrainConfig& train) {
  const int64_t step = int64_t{train.microbatch_tokens()} * train.microbatches();
  if (step % tokens != 0) {
    throw UserError("a step of {} tokens is no whole number of micro-batches of {}; change `base`",
                    step, tokens);
  }
  proto::Config limits;
  ApplyOverride(fmt::format("train.microbatch_tokens={}", tokens), limits);
  ApplyOverride(fmt::format("train.microbatches={}", step / tokens), limits);
  train.MergeFrom(limits.train());
}

// Replaces each point by one for each value. The first list with several numbers is the x axis,
// and the others make the series.
template <typename Values, typename Set>
void Multiply(SweepPoints& swept, const Values& values, const std::string& name, Set set) {
  if (values.empty()) return;
  if (std::ssize(swept.points) * values.size() > kMaxPoints) {
    throw UserError("it has over {} points; shorten its lists", kMaxPoints);
  }
  constexpr bool kNumbers = std::is_integral_v<typename Values::value_type>;
  const bool is_x = kNumbers && values.size() > 1 && swept.x_name.empty();
  if (is_x) swept.x_name = name;
  std::vector<Point> points;
  for (const Point& before : swept.points) {
    for (const auto& value : values) {
      Point& point = points.emplace_back(before);
      set(point, value);
      if constexpr (kNumbers) point.x = is_x ? value : point.x;
      if (is_x || values.size() == 1) continue;
      std::string label = fmt::format("{}{}", value, kNumbers ? " " + name : "");
      if (label == fmt::format("0 {}", kSliceAxis)) label = "whole windows";
      point.series += (point.series.empty() ? "" : ", ") + label;
    }
  }
  swept.points = std::move(points);
}

void SetSchedule(const std::string& name, const std::filesystem::path& folder, Point& point) {
  const std::vector<std::string> words = AllWords(*proto::PipelineConfig::Schedule_descriptor());
  proto::PipelineConfig& pipeline = *point.config.mutable_pipeline();
  point.schedule = name;
  std::error_code absent;
  if (std::ranges::count(words, name) > 0) {
    pipeline.set_schedule(name);
    pipeline.clear_plan();
  } else if (is_regular_file(folder / name, absent)) {
    pipeline.clear_schedule();
    pipeline.set_plan(folder / name);
  } else {
    throw UserError("`schedule` has \"{}\", which is neither a plan file nor one of {}", name,
                    fmt::join(words, ", "));
  }
}

// Where the ranks or the replicas lie along the axis, it shows all of a point's devices.
void CountDevices(SweepPoints& swept) {
  const bool listed = !swept.sweep.devices().empty();
  const bool on_axis = swept.x_name == "ranks" || swept.x_name == "replicas";
  for (Point& point : swept.points) {
    const int replicas = point.config.pipeline().data_parallel();
    if (listed && point.ranks % replicas != 0) {
      throw UserError("{} replicas cannot share {} devices equally", replicas, point.ranks);
    }
    if (listed) point.ranks /= replicas;
  }
  const auto is_known = [](const Point& point) { return point.ranks > 0; };
  if (!on_axis || listed || !std::ranges::all_of(swept.points, is_known)) return;
  for (Point& point : swept.points) {
    point.x = static_cast<int>(std::min<int64_t>(point.devices(), std::numeric_limits<int>::max()));
  }
  swept.x_name = kDevicesAxis;
}

void ListPoints(const proto::Config& base, const std::filesystem::path& folder,
                SweepPoints& swept) {
  const proto::Sweep& sweep = swept.sweep;
  swept.points = {{.config = base, .ranks = HoldOf(sweep) == proto::Sweep::MEMORY ? 0 : 1}};
  if (const std::string& plan = base.pipeline().plan(); !plan.empty()) {
    swept.points[0].config.mutable_pipeline()->set_plan(folder / plan);
    swept.points[0].schedule = plan;
  } else {
    swept.points[0].schedule = base.pipeline().schedule();
  }
  Multiply(swept, sweep.devices(), std::string(kDevicesAxis),
           [](Point& point, int n) { point.ranks = n; });
  const bool by_devices = !swept.x_name.empty();
  Multiply(swept, sweep.depth(), "layers", [](Point& point, int n) { SetDepth(n, point.config); });
  const int64_t parameters = sweep.has_parameters()
                                 ? sweep.parameters()
                                 : ParametersOf(std::ranges::max(swept.points, {}, [](auto& one) {
                                                  return DepthOf(one.config);
                                                }).config);
  for (Point& point : swept.points) {
    if (!by_devices) point.x = DepthOf(point.config);
    if (HoldOf(sweep) == proto::Sweep::PARAMETERS)
      point.config = WithParameters(point.config, parameters);
    if (HoldOf(sweep) == proto::Sweep::MEMORY)
      point.config.mutable_runtime()->set_memory_gib(sweep.memory_gib());
    if (HoldOf(sweep) == proto::Sweep::LAYERS_PER_RANK) {
      point.ranks = static_cast<int>(CeilDiv(point.x, sweep.layers_per_rank()));
    }
  }
  Multiply(swept, sweep.width(), "wide",
           [](Point& point, int n) { point.config = WithWidth(point.config, n); });
  Multiply(swept, sweep.ranks(), "ranks", [](Point& point, int n) { point.ranks = n; });
  Multiply(swept, sweep.replicas(), "replicas",
           [](Point& point, int n) { point.config.mutable_pipeline()->set_data_parallel(n); });
  Multiply(swept, sweep.microbatches(), "micro-batches",
           [](Point& point, int n) { point.config.mutable_train()->set_microbatches(n); });
  Multiply(swept, sweep.microbatch_tokens(), "tokens a micro-batch",
           [](Point& point, int n) { point.config.mutable_train()->set_microbatch_tokens(n); });
  Multiply(swept, sweep.window(), "tokens a window", [](Point& point, int n) {
    point.config.mutable_train()->set_sequence_tokens(n);
    Resize(n, *point.config.mutable_train());
  });
  Multiply(swept, sweep.slice_tokens(), std::string(kSliceAxis), [](Point& point, int n) {
    proto::TrainConfig& train = *point.config.mutable_train();
    if (!train.has_sequence_tokens()) {
      throw UserError("`slice_tokens` needs a window; list `window`, or set train.sequence_tokens");
    }
    Resize(n > 0 ? std::min(n, train.sequence_tokens()) : train.sequence_tokens(), train);
  });
  Multiply(swept, sweep.schedule(), "",
           [&](Point& point, const std::string& name) { SetSchedule(name, folder, point); });
  Multiply(swept, sweep.chunks(), "chunks",
           [](Point& point, int n) { point.config.mutable_pipeline()->set_chunks(n); });
  CountDevices(swept);
  if (swept.x_name.empty()) swept.x_name = "layers";
  if (swept.x_name == "wide") swept.x_name = "width";
}

SweepPoints Expand(const proto::Study& study, const proto::Sweep& sweep,
                   const std::filesystem::path& folder) {
  CheckHold(sweep);
  SweepPoints swept = {.sweep = sweep};
  if (sweep.has_cluster()) swept.cluster = ReadCluster(folder / sweep.cluster());
  proto::Config base = study.base();
  base.MergeFrom(sweep.base());
  const bool on_gpu = swept.cluster ? OnGpu(*swept.cluster)
                                    : GpuUseOf(base.runtime()) != GpuUse::kNever &&
                                          !FindCudaDevices().bus_ids.empty();
  if (!base.train().init_from().empty())
    base.mutable_train()->set_init_from(folder / base.train().init_from());
  const Input input = DescribeInput(base, study.has_data() ? study.data() : "", on_gpu);
  base = input.config;
  // That has given the model's shape, and its weights make no difference to a time.
  base.mutable_train()->clear_init_from();
  // A rank is one device, so that more ranks mean more compute.
  if (base.runtime().threads() == 0) base.mutable_runtime()->set_threads(1);
  base.mutable_train()->set_steps(study.warmup_steps() + study.steps());
  base.mutable_train()->set_save(false);
  base.mutable_train()->set_validate_every(0);
  ListPoints(base, folder, swept);

  const std::string shared =
      fmt::format("{}\n{}\n{}\n{}", sweep.name(), study.warmup_steps(), ToText(input.corpus.info),
                  swept.cluster ? ToText(*swept.cluster) : "") +
      (sweep.best_split() ? "best split" : "");
  for (Point& point : swept.points) {
    CheckModel(point.config.model());
    if (point.series.empty()) point.series = point.schedule;
    const std::string& plan = point.config.pipeline().plan();
    point.key = KeyOf(fmt::format("{}\n{}\n{}\n{}", shared, point.ranks, ToText(point.config),
                                  plan.empty() ? "" : ReadFile(plan, int64_t{1} << 28)));
  }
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

std::string KeyOf(std::string_view identity) {
  return fmt::format("{:016x}", StreamNamed(identity));
}

StudyPoints ReadStudy(const std::filesystem::path& file) {
  StudyPoints listed;
  proto::Study& study = listed.study;
  MergeTextFile(file, study);
  if (study.sweeps().empty()) {
    throw UserError("{} has no `sweeps`; add one, such as sweeps {{ depth: [12, 100] ranks: 2 }}",
                    file.string());
  }
  if (study.data() == kSynthetic) {
    RefuseCorpusNamedSynthetic(file.parent_path());
  } else {
    std::vector<std::string> folders = FoldersOf(study.data(), file.parent_path());
    for (std::string& folder : folders) folder = file.parent_path() / folder;
    study.set_data(fmt::format("{}", fmt::join(folders, ",")));
  }
  int64_t points = 0;
  for (proto::Sweep sweep : study.sweeps()) {
    if (sweep.name().empty()) sweep.set_name(fmt::format("Sweep {}", listed.sweeps.size() + 1));
    try {
      listed.sweeps.push_back(Expand(study, sweep, file.parent_path()));
      points += std::ssize(listed.sweeps.back().points);
      if (points > kMaxPoints) throw UserError("the study passes {} points; split it", kMaxPoints);
    } catch (const UserError& error) {
      throw UserError("{}, sweep \"{}\": {}", file.string(), sweep.name(), error.what());
    }
  }
  return listed;
}

}  // namespace deeppipe
