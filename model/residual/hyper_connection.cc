#include "model/residual/hyper_connection.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/residual/pre_norm.h"
#include "model/residual/stream_end.h"

namespace deeppipe {
namespace {

using enum Lifetime;

// A row has its streams side by side.
Tensor StreamsIn(const Flow& flow, const Pass& pass, const ModelSpec& spec, Stack stack) {
  return Tensor::Dense(flow.wide.data(), DType::kF32, pass.batch.side(stack).rows,
                       spec.scheme(stack).settings.streams * spec.hidden);
}

// The reads start as the streams' mean, and the writes at 1. The mix starts so near the identity
// that all of a stack's mixes together move a stream about once, so that the streams can differ.
std::vector<float> StartingBiases(const SchemeSettings& settings, const StreamGates& shape) {
  const int n = shape.streams;
  std::vector<float> biases(shape.count());
  std::fill_n(biases.begin(), n, static_cast<float>(-std::log(std::max(n - 1, 1))));
  for (int i = 0; i < n && shape.mixes(); ++i) {
    biases[shape.Mix(i, i)] =
        static_cast<float>(std::log(1.0 * n * settings.layer_sublayers * settings.layers()));
  }
  return biases;
}

// The gates' tensors, and the read through them. The gates only steer branches that are small
// already, so they keep the full rate at any depth.
class Gates {
 public:
  struct Views {
    Tensor kept;  // The streams, as an operand.
    StreamGates gates;
    Tensor d_gates;
    Tensor d_logits;
  };

  Gates(const ModelSpec& spec, Stack stack, int parts, std::optional<LayerId> layer,
        const std::string& name, TensorTable& table)
      : spec_(spec), stack_(stack), shape_{spec.scheme(stack).settings.streams, parts} {
    constexpr float kDeviation = 0.02F;
    constexpr float kScale = 0.01F;
    const auto vector = [&](const char* ending, int size, std::vector<float> start) {
      return table.Add(layer, {{.name = name + ending,
                                .shape = {size},
                                .role = Role::kGate,
                                .exact = true,
                                .start = std::move(start)}});
    };
    weight_ =
        table.AddPadded(layer, {.name = name + ".weight",
                                .shape = {shape_.count(), int64_t{shape_.streams} * spec.hidden},
                                .role = Role::kGate,
                                .deviation = kDeviation});
    biases_ = vector(".bias", shape_.count(), StartingBiases(spec.scheme(stack).settings, shape_));
    scales_ = vector(".scale", parts, {kScale});
  }

  Tensor Streams(const Pass& pass) const {
    return StreamsIn(pass.scratch.flow, pass, spec_, stack_);
  }
  Tensor Gradient(const Pass& pass) const {
    return StreamsIn(pass.scratch.d_flow, pass, spec_, stack_);
  }

  Views Bind(Binder& memory) const {
    Views views = {memory.Operand(kFromForward, weight_.cols), shape_,
                   memory.Floats(kWithinPass, shape_.count() + shape_.parts),
                   memory.Operand(kWithinPass, weight_.rows)};
    views.gates.logits = memory.Floats(kFromForward, weight_.rows);
    views.gates.inverse_rms = memory.Floats(kFromForward, 1);
    views.gates.values = memory.Floats(kFromForward, shape_.count());
    return views;
  }

  // `views.kept` must be written.
  void Read(const Pass& pass, const Views& views, const Tensor& out) const {
    pass.backend.Linear(
        {.x = views.kept, .weight = pass.parameters.Operand(weight_), .y = views.gates.logits});
    pass.backend.ReadStreams(
        {WithParameters(pass, views.gates), Streams(pass), spec_.norm_eps, out});
  }

  void ReadBackward(const Pass& pass, const Views& views, const Tensor& d_out) const {
    Backend& backend = pass.backend;
    const Parameters& parameters = pass.parameters;
    backend.ReadStreamsBackward({WithParameters(pass, views.gates), views.kept, d_out,
                                 views.d_gates, views.d_logits, Gradient(pass)});
    backend.AddRows(views.d_gates.Cols(0, shape_.count()), parameters.Gradient(biases_));
    backend.AddRows(views.d_gates.Cols(shape_.count(), shape_.parts), parameters.Gradient(scales_));
    backend.LinearBackwardWeight({views.kept, views.d_logits, parameters.Gradient(weight_)});
    backend.LinearBackwardInput({.dy = views.d_logits,
                                 .weight = parameters.Operand(weight_),
                                 .dx = Gradient(pass),
                                 .accumulate = true});
  }

 private:
  StreamGates WithParameters(const Pass& pass, StreamGates gates) const {
    gates.scales = pass.parameters.Exact(scales_);
    gates.biases = pass.parameters.Exact(biases_);
    return gates;
  }

  const ModelSpec& spec_;
  Stack stack_;
  StreamGates shape_;
  Parameter weight_;
  Parameter biases_;
  Parameter scales_;
};

class HyperConnection final : public Residual {
 public:
  HyperConnection(const SublayerPlace& place, int parts)
      : hidden_(place.spec.hidden),
        normed_(place),
        gates_(place.spec, place.layer.stack, parts, place.layer, place.name + "_streams",
               place.table) {}

  bool passes_stream_on() const override { return false; }
  Tensor StreamOperand(Binder& memory) const override { return Bind(memory).gates.kept; }
  Tensor Stream(const Pass& pass, Stack /*stack*/) const override { return gates_.Streams(pass); }
  void Reserve(Binder& memory) const override { Bind(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Views views = Bind(memory);
    const Tensor& read = views.normed.narrow;
    gates_.Read(pass, views.gates, read);
    normed_.Forward(pass, views.normed, {.residual = read}, branch, views.output);
    if (branch.dropout.threshold > 0) {
      pass.backend.AddNorm({.residual = read,
                            .alpha = 0,
                            .branch = views.output,
                            .dropout = branch.dropout,
                            .operand = views.output});
    }
    pass.backend.WriteStreams(
        {views.gates.gates, views.output, gates_.Streams(pass), branch.next_input});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Views views = Bind(memory);
    const Tensor& narrow = views.normed.narrow;
    pass.backend.WriteStreamsBackward({views.gates.gates, views.output, views.gates.kept,
                                       gates_.Gradient(pass), narrow, views.gates.d_gates});
    pass.backend.AddNormBackward(branch.Into({.d_out = narrow}));
    pass.backend.AddNormBackward(
        normed_.Backward(pass, views.normed, branch, narrow, /*accumulate=*/false));
    gates_.ReadBackward(pass, views.gates, narrow);
  }

 private:
  struct Views {
    NormedBranch::Views normed;
    Gates::Views gates;
    Tensor output;  // The branch's, after its dropout.
  };
  Views Bind(Binder& memory) const {
    return {normed_.Bind(memory), gates_.Bind(memory), memory.Operand(kFromForward, hidden_)};
  }

  int hidden_;
  NormedBranch normed_;
  Gates gates_;
};

// Each stream starts as a copy of the embedding.
class Copies final : public Part {
 public:
  Copies(const ModelSpec& spec, Stack stack) : spec_(spec), stack_(stack) {}

  void Forward(const Pass& pass, const PartSlots& /*slots*/) const override {
    const Tensor streams = StreamsIn(pass.scratch.flow, pass, spec_, stack_);
    for (int first = 0; first < streams.cols; first += spec_.hidden) {
      pass.backend.Rotate({.from = pass.Stream(stack_), .to = streams.Cols(first, spec_.hidden)});
    }
  }

  void BackwardInput(const Pass& pass, const PartSlots& /*slots*/) const override {
    pass.backend.ReadStreams({.gates = {spec_.scheme(stack_).settings.streams},
                              .streams = StreamsIn(pass.scratch.d_flow, pass, spec_, stack_),
                              .out = pass.StreamGradient(stack_)});
  }

 private:
  const ModelSpec& spec_;
  Stack stack_;
};

// One more read feeds the stack's last norm.
class LastRead final : public StreamEnd {
 public:
  LastRead(const ModelSpec& spec, Stack stack, TensorTable& table)
      : StreamEnd(spec, stack),
        gates_(spec, stack, 1, std::nullopt, std::string(NameOf(stack)) + ".streams", table) {}

 private:
  void Reserve(Binder& memory) const override { gates_.Bind(memory); }

  void Narrow(const Pass& pass, Binder& memory) const override {
    const Gates::Views views = gates_.Bind(memory);
    pass.backend.Convert(views.kept, gates_.Streams(pass));
    gates_.Read(pass, views, pass.Stream(memory.stack()));
  }

  void NarrowBackward(const Pass& pass, Binder& memory) const override {
    gates_.ReadBackward(pass, gates_.Bind(memory), pass.StreamGradient(memory.stack()));
  }

  Gates gates_;
};

}  // namespace

// The streams' mean starts as Pre-LN's stream does, so the branches start and learn as they do
// there.
template <bool kMixes>
ResidualScheme HyperConnectionScheme(const SchemeSettings& settings) {
  ResidualScheme scheme = PreLnScheme(settings.layers());
  scheme.make = [](const SublayerPlace& place) -> std::unique_ptr<Residual> {
    return std::make_unique<HyperConnection>(place, kMixes ? 3 : 2);
  };
  scheme.make_start = MakePart<Copies>;
  scheme.make_end = MakePart<LastRead, TensorTable&>;
  scheme.width = [](const SchemeSettings& own, int /*sublayer*/) {
    return StreamWidth{own.streams};
  };
  // An operand counts as half a float.
  scheme.work = [](const SchemeSettings& own, int /*sublayer*/) {
    const int n = own.streams;
    return SchemeWork{.forward_floats = 4.0 * n + 1,
                      .backward_floats = (kMixes ? 7.5 : 6) * n + 4,
                      .multiply_adds = 1.0 * n * StreamGates{n, kMixes ? 3 : 2}.count(),
                      .operations = 3};
  };
  scheme.key = "streams";
  return scheme;
}

template ResidualScheme HyperConnectionScheme<false>(const SchemeSettings&);
template ResidualScheme HyperConnectionScheme<true>(const SchemeSettings&);

}  // namespace deeppipe
