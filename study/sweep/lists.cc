#include "study/sweep/lists.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "model/config.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/text_proto.h"
#include "runtime/tensor.h"
#include "study/sweep/shapes.h"

namespace deeppipe {
namespace {

void SetDepth(int depth, proto::Config& config) {
  proto::ModelConfig& model = *config.mutable_model();
  const bool both = model.encoder_layers() > 0 && model.decoder_layers() > 0;
  if (both && depth < 2) throw UserError("an encoder-decoder needs a depth of at least 2");
  const auto share = static_cast<int>(int64_t{depth} * model.encoder_layers() / DepthOf(config));
  model.set_encoder_layers(both ? std::clamp(share, 1, depth - 1) : share);
  model.set_decoder_layers(depth - model.encoder_layers());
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

// Defaults may follow from any key, so each point is settled afresh.
void MultiplyByKeys(const SweepBase& base, SweepPoints& swept) {
  for (Point& point : swept.points) {
    const proto::Config listed = std::exchange(point.config, base.keys);
    proto::ModelConfig& model = *point.config.mutable_model();
    if (!swept.sweep.depth().empty()) {
      model.set_encoder_layers(listed.model().encoder_layers());
      model.set_decoder_layers(listed.model().decoder_layers());
    }
    if (!swept.sweep.norm().empty()) model.set_norm(listed.model().norm());
    *point.config.mutable_pipeline() = listed.pipeline();
  }
  for (const proto::Sweep::Key& varied : swept.sweep.vary()) {
    std::vector<std::string> assignments;
    for (const std::string& value : varied.values())
      assignments.push_back(varied.key() + "=" + value);
    Multiply(swept, assignments, "",
             [](Point& point, const std::string& text) { ApplyOverride(text, point.config); });
  }
  for (Point& point : swept.points) point.config = base.settle(point.config);
}

}  // namespace

void ListPoints(const SweepBase& base, const std::filesystem::path& folder, SweepPoints& swept) {
  const proto::Sweep& sweep = swept.sweep;
  swept.points = {{.config = base.settled, .ranks = swept.hold() == proto::Sweep::MEMORY ? 0 : 1}};
  if (const std::string& plan = base.settled.pipeline().plan(); !plan.empty()) {
    swept.points[0].config.mutable_pipeline()->set_plan(folder / plan);
    swept.points[0].schedule = plan;
  } else {
    swept.points[0].schedule = base.settled.pipeline().schedule();
  }
  Multiply(swept, sweep.depth(), "layers", [](Point& point, int n) { SetDepth(n, point.config); });
  const int64_t parameters = sweep.has_parameters()
                                 ? sweep.parameters()
                                 : ParametersOf(std::ranges::max(swept.points, {}, [](auto& one) {
                                                  return DepthOf(one.config);
                                                }).config);
  Multiply(swept, sweep.norm(), "", [](Point& point, const std::string& norm) {
    ApplyOverride("model.norm=" + norm, point.config);
  });
  if (!sweep.vary().empty()) MultiplyByKeys(base, swept);
  for (Point& point : swept.points) {
    point.x = DepthOf(point.config);
    CheckModel(point.config.model());
    if (swept.hold() == proto::Sweep::PARAMETERS)
      point.config = WithParameters(point.config, parameters);
    if (swept.hold() == proto::Sweep::MEMORY)
      point.config.mutable_runtime()->set_memory_gib(sweep.memory_gib());
    if (swept.hold() == proto::Sweep::LAYERS_PER_RANK) {
      point.ranks = static_cast<int>(CeilDiv(point.x, sweep.layers_per_rank()));
    }
  }
  Multiply(swept, sweep.devices(), std::string(kDevicesAxis),
           [](Point& point, int n) { point.ranks = n; });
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

}  // namespace deeppipe
