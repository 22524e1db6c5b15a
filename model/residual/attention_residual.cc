// Plane 0 of the stream is the embedding, and plane b + 1 the sum of block b. Each plane has one
// running gradient, which crosses every cut between stages, so that the order of its sum is fixed.
#include "model/residual/attention_residual.h"

#include <algorithm>

#include "model/residual/pre_norm.h"
#include "model/residual/stream_end.h"

namespace deeppipe {
namespace {

using enum Lifetime;

// The plane that a sublayer adds into.
int PlaneOf(const SchemeSettings& settings, int sublayer) {
  const int64_t blocks = std::min(settings.residual_blocks, settings.sublayers);
  return 1 + static_cast<int>(sublayer * blocks / settings.sublayers);
}

int SourcesOf(const SchemeSettings& settings, int sublayer) {
  return sublayer == 0 ? 1 : 1 + PlaneOf(settings, sublayer - 1);
}

Planes PlanesIn(std::byte* memory, const Pass& pass, const ModelSpec& spec, Stack stack) {
  return {Tensor::Dense(memory, DType::kF32, pass.batch.side(stack).rows, spec.hidden),
          spec.plane_stride()};
}

// A mix's two tensors. A query only chooses among sources, so it keeps the full rate at any depth.
class Mix {
 public:
  struct Views {
    Tensor scores;
    Tensor d_query_rows;
    Tensor d_gain_rows;
  };

  Mix(const ModelSpec& spec, Stack stack, int count, std::optional<LayerId> layer,
      const std::string& name, TensorTable& table)
      : spec_(spec), stack_(stack), count_(count) {
    const auto add = [&](const char* ending, Role role) {
      return table.Add(
          layer, {{.name = name + ending, .shape = {spec.hidden}, .role = role, .exact = true}});
    };
    query_ = add(".query", Role::kGate);
    gain_ = add(".gain", Role::kGain);
  }

  int count() const { return count_; }
  Planes Sources(const Pass& pass) const {
    return PlanesIn(pass.scratch.flow.wide.data(), pass, spec_, stack_);
  }
  Planes Gradients(const Pass& pass) const {
    return PlanesIn(pass.scratch.d_flow.wide.data(), pass, spec_, stack_);
  }

  Views Bind(Binder& memory) const {
    return {memory.Floats(kFromForward, 2 * count_ + 1), memory.Operand(kWithinPass, spec_.hidden),
            memory.Operand(kWithinPass, spec_.hidden)};
  }

  MixSourcesArgs Args(const Pass& pass, const Views& views, const Tensor& last,
                      const Tensor& out = {}) const {
    return {Sources(pass),
            count_,
            pass.parameters.Exact(query_),
            pass.parameters.Exact(gain_),
            spec_.norm_eps,
            views.scores,
            last,
            out};
  }

  void Backward(const Pass& pass, const Views& views, const MixSourcesArgs& forward,
                const Tensor& d_out) const {
    pass.backend.MixSourcesBackward(
        {forward, d_out, Gradients(pass), views.d_query_rows, views.d_gain_rows});
    pass.backend.AddRows(views.d_query_rows, pass.parameters.Gradient(query_));
    pass.backend.AddRows(views.d_gain_rows, pass.parameters.Gradient(gain_));
  }

 private:
  const ModelSpec& spec_;
  Stack stack_;
  int count_;
  Parameter query_;
  Parameter gain_;
};

// It keeps only its block's sum so far. Its stage keeps the settled planes once for all its
// sublayers.
class AttentionResidual final : public Residual {
 public:
  explicit AttentionResidual(const SublayerPlace& place)
      : hidden_(place.spec.hidden),
        plane_(PlaneOf(place.scheme().settings, place.number)),
        normed_(place),
        mix_(place.spec, place.layer.stack, SourcesOf(place.scheme().settings, place.number),
             place.layer, place.name + "_sources", place.table) {}

  bool passes_stream_on() const override { return false; }
  Tensor Stream(const Pass& pass, Stack /*stack*/) const override {
    return mix_.Sources(pass)[plane_];
  }
  void Skip(const Pass& pass, Stack /*stack*/) const override { OpenBlock(pass); }
  void Reserve(Binder& memory) const override { Bind(memory); }

  void Forward(const Pass& pass, Binder& memory, const BranchForward& branch) const override {
    const Views views = Bind(memory);
    const Tensor sum = mix_.Sources(pass)[plane_];
    pass.backend.MixSources(mix_.Args(pass, views.mix, views.open, views.normed.narrow));
    normed_.Forward(pass, views.normed, {.residual = views.normed.narrow}, branch, branch.output);
    OpenBlock(pass);
    pass.backend.AddNorm(
        {.residual = sum, .branch = branch.output, .dropout = branch.dropout, .sum = sum});
  }

  void Backward(const Pass& pass, Binder& memory, const BranchBackward& branch) const override {
    const Views views = Bind(memory);
    const Tensor& narrow = views.normed.narrow;
    pass.backend.AddNormBackward(branch.Into({.d_out = mix_.Gradients(pass)[plane_]}));
    pass.backend.AddNormBackward(
        normed_.Backward(pass, views.normed, branch, narrow, /*accumulate=*/false));
    mix_.Backward(pass, views.mix, mix_.Args(pass, views.mix, views.open), narrow);
  }

 private:
  struct Views {
    NormedBranch::Views normed;
    Mix::Views mix;
    Tensor open;  // It is empty in a block's first sublayer.
  };
  // Every sublayer takes the room for `open`, so that a stack's last layer needs the most.
  Views Bind(Binder& memory) const {
    Views views = {normed_.Bind(memory), mix_.Bind(memory), memory.Operand(kFromForward, hidden_)};
    if (opens_block()) views.open = {};
    return views;
  }
  bool opens_block() const { return plane_ == mix_.count(); }
  void OpenBlock(const Pass& pass) const {
    const Tensor sum = mix_.Sources(pass)[plane_];
    if (opens_block()) pass.backend.Fill(sum.data, 0, sum.bytes());
  }

  int hidden_;
  int plane_;
  NormedBranch normed_;
  Mix mix_;
};

class FirstSource final : public Part {
 public:
  FirstSource(const ModelSpec& /*spec*/, Stack stack) : stack_(stack) {}

  void Forward(const Pass& pass, const PartSlots& /*slots*/) const override {
    const Tensor stream = pass.Stream(stack_);
    pass.backend.Copy(pass.scratch.flow.wide.data(), stream.data, stream.bytes());
  }
  void BackwardInput(const Pass& pass, const PartSlots& /*slots*/) const override {
    const Tensor d_stream = pass.StreamGradient(stack_);
    pass.backend.Copy(d_stream.data, pass.scratch.d_flow.wide.data(), d_stream.bytes());
  }

 private:
  Stack stack_;
};

// One more mix, of all the planes, feeds the stack's last norm.
class LastMix final : public StreamEnd {
 public:
  LastMix(const ModelSpec& spec, Stack stack, TensorTable& table)
      : StreamEnd(spec, stack),
        mix_(spec, stack, spec.scheme(stack).WidthBefore(spec.depth.of(stack)).planes, std::nullopt,
             std::string(NameOf(stack)) + ".sources", table),
        bytes_(spec.PlaneBytes(mix_.count())) {}

 private:
  void Reserve(Binder& memory) const override {
    mix_.Bind(memory);
    memory.Bytes(kFromForward, bytes_);
  }

  void Narrow(const Pass& pass, Binder& memory) const override {
    pass.backend.MixSources(mix_.Args(pass, mix_.Bind(memory), {}, pass.Stream(memory.stack())));
    if (pass.mode == Mode::kEvaluate) return;
    pass.backend.Copy(memory.Bytes(kFromForward, bytes_).data(), pass.scratch.flow.wide.data(),
                      bytes_);
  }

  void NarrowBackward(const Pass& pass, Binder& memory) const override {
    const Mix::Views views = mix_.Bind(memory);
    MixSourcesArgs forward = mix_.Args(pass, views, {});
    forward.sources.first.data = memory.Bytes(kFromForward, bytes_).data();
    mix_.Backward(pass, views, forward, pass.StreamGradient(memory.stack()));
  }

  Mix mix_;
  int64_t bytes_;
};

}  // namespace

// With its queries at 0, a mix is the sources' mean, and a norm of that is Pre-LN's.
ResidualScheme AttentionResidualScheme(const SchemeSettings& settings) {
  ResidualScheme scheme = PreLnScheme(settings.layers());
  scheme.make = MakeResidual<AttentionResidual>;
  scheme.make_start = MakePart<FirstSource>;
  scheme.make_end = MakePart<LastMix, TensorTable&>;
  scheme.width = [](const SchemeSettings& own, int sublayer) {
    return StreamWidth{SourcesOf(own, sublayer), SourcesOf(own, sublayer) - 1};
  };
  scheme.work = [](const SchemeSettings& own, int sublayer) {
    const double sources = SourcesOf(own, sublayer);
    return SchemeWork{
        .forward_floats = sources + 2, .backward_floats = 3 * sources + 4, .operations = 2};
  };
  scheme.key = "residual_blocks";
  return scheme;
}

}  // namespace deeppipe
