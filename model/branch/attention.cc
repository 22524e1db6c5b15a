#include "model/branch/attention.h"

#include "model/modules/projection.h"
#include "model/modules/rotary.h"
#include "model/modules/window_keys.h"
#include "model/pass/decoding.h"
#include "model/pass/observer.h"

namespace deeppipe {
namespace {

using enum Lifetime;

// Queries and keys only choose among the values, so they start and learn as in a shallow model.
ProjectionSlice Queries(const SublayerPlace& place) {
  return {place.name + ".q_proj", place.spec.attended(), Reach::kIndirect};
}
ProjectionSlice Keys(const SublayerPlace& place) {
  return {place.name + ".k_proj", place.spec.attended() / place.spec.head_group, Reach::kIndirect};
}
ProjectionSlice Values(const SublayerPlace& place) {
  return {place.name + ".v_proj", place.spec.attended() / place.spec.head_group, Reach::kBranch};
}

// In `pair`, the keys are the left half and the values are the right half.
struct QueriesAndPairs {
  Tensor queries;
  Tensor pair;

  Tensor keys() const { return pair.Cols(0, pair.cols / 2); }
  Tensor values() const { return pair.Cols(pair.cols / 2, pair.cols / 2); }
};

// What both branches do once they have queries, keys and values: attend, and project the result.
class AttentionCore {
 public:
  struct Views {
    Tensor log_sum;
    Tensor context;
    Tensor d_context;
    Tensor spare;
  };

  AttentionCore(const SublayerPlace& place, Stack key_stack)
      : spec_(place.spec),
        layer_(place.layer),
        key_stack_(key_stack),
        dropout_site_(place.dropout_site),
        out_(Projection::ToStream(place, place.spec.attended(), place.name + ".out_proj")) {}

  int width() const { return spec_.attended(); }
  const Projection& out() const { return out_; }

  // The layer's caches if the pass is decoding with them, and otherwise null.
  const LayerCache* CacheIn(const Pass& pass) const {
    const bool cached = pass.decoding != nullptr && layer_.stack == Stack::kDecoder;
    return cached ? &pass.decoding->caches[layer_.index] : nullptr;
  }

  Arithmetic ArithmeticFor(double queries, double keys, double input_projections) const {
    const double attention = 2 * queries * keys * width();
    return {.projections = input_projections + queries * out_.weights(),
            .attention = attention,
            .masked = causal() ? attention / 2 : 0};
  }

  Views Bind(Binder& memory) const {
    return {memory.Floats(kFromForward, spec_.heads), memory.Operand(kFromForward, width()),
            memory.Operand(kWithinPass, width()), memory.Floats(kWithinPass, spec_.heads)};
  }

  AttentionArgs Args(const Pass& pass, const Views& views, const QueriesAndPairs& inputs) const {
    return {.batch = pass.batch.header,
            .queries = pass.batch.side(layer_.stack).sentences,
            .keys = spec_.sliced() ? pass.batch.keys : pass.batch.side(key_stack_).sentences,
            .query_windows = pass.batch.side(layer_.stack).windows,
            .key_windows =
                spec_.sliced() ? pass.batch.key_windows : pass.batch.side(key_stack_).windows,
            .heads = spec_.heads,
            .causal = causal(),
            .long_sequences = causal() && (pass.decoding == nullptr ? spec_.long_sequences
                                                                    : pass.decoding->long_prompts),
            .sliced = spec_.sliced(),
            .dropout = pass.DropoutAt(dropout_site_, spec_.attention_dropout),
            .q = inputs.queries,
            .k = inputs.keys(),
            .v = inputs.values(),
            .out = views.context,
            .log_sum = views.log_sum};
  }

  void Forward(const Pass& pass, const AttentionArgs& args, const Tensor& output) const {
    pass.backend.Attention(args);
    if (pass.observer != nullptr) pass.observer->AtAttention(layer_, key_stack_, args);
    out_.Forward(pass, {.x = args.out, .y = output});
  }

  struct Flows {
    QueriesAndPairs inputs;
    QueriesAndPairs d_inputs;
    QueriesAndPairs d_biases;
    Tensor d_output;
    QueriesAndPairs sums;  // Its pair is given in a slice.
  };
  void Backward(const Pass& pass, const Views& views, const Flows& flows, Halves& halves) const {
    halves.Weight([&] { out_.BackwardWeight(pass, views.context, flows.d_output); });
    halves.Input([&] {
      out_.BackwardInput(pass, {.dy = flows.d_output, .dx = views.d_context});
      pass.backend.AttentionBackward({.forward = Args(pass, views, flows.inputs),
                                      .d_out = views.d_context,
                                      .dq = flows.d_inputs.queries,
                                      .dk = flows.d_inputs.keys(),
                                      .dv = flows.d_inputs.values(),
                                      .spare = views.spare,
                                      .dq_bias = flows.d_biases.queries,
                                      .dk_bias = flows.d_biases.keys(),
                                      .dv_bias = flows.d_biases.values(),
                                      .dk_sums = flows.sums.keys(),
                                      .dv_sums = flows.sums.values()});
    });
  }

 private:
  bool causal() const { return key_stack_ == Stack::kDecoder; }

  const ModelSpec& spec_;
  LayerId layer_;
  Stack key_stack_;
  uint32_t dropout_site_;
  Projection out_;
};

class SelfAttention final : public Branch {
 public:
  explicit SelfAttention(const SublayerPlace& place)
      : spec_(place.spec),
        in_(place, place.spec.hidden, {Queries(place), Keys(place), Values(place)},
            place.spec.qkv_bias),
        rotary_(place),
        core_(place, place.layer.stack) {}

  Arithmetic ArithmeticFor(Lengths lengths) const override {
    return core_.ArithmeticFor(lengths.own, lengths.own, lengths.own * in_.weights());
  }
  CacheWidths cache_widths() const override { return {.history = pair_width()}; }
  void Reserve(Binder& memory) const override { Bind(memory); }
  Tensor OutputBiasGradient(const Pass& pass) const override {
    return core_.out().BiasGradient(pass);
  }

  void Forward(const Pass& pass, Binder& memory, const Tensor& input,
               const Tensor& output) const override {
    const Views views = Bind(memory);
    in_.Forward(pass, {.x = input, .y = views.projected});
    rotary_.Forward(pass, views.rotary, views.projected);
    QueriesAndPairs fresh = Apart(views.projected);
    if (spec_.sliced()) fresh.pair = views.window.Join(pass, fresh.pair);
    const LayerCache* cache = core_.CacheIn(pass);
    if (cache == nullptr) return core_.Forward(pass, core_.Args(pass, views.core, fresh), output);

    const Decoding& decoding = *pass.decoding;
    const Tensor& history = cache->history;
    pass.backend.CopyRows({decoding.inherited.moves, decoding.inherited.count, history, history});
    pass.backend.CopyRows({decoding.appended.moves, decoding.appended.count, fresh.pair, history});
    AttentionArgs args = core_.Args(pass, views.core, {fresh.queries, history});
    args.keys = decoding.histories;
    core_.Forward(pass, args, output);
  }

  void Backward(const Pass& pass, Binder& memory, const BranchGradients& gradients,
                Halves& halves) const override {
    const Views views = Bind(memory);
    QueriesAndPairs inputs = Apart(views.projected);
    halves.Input([&] {
      if (spec_.sliced()) inputs.pair = views.window.Rejoin(pass, inputs.pair);
    });
    // Attention sums the biases' gradients in passing, unless they have yet to be turned back.
    const Tensor d_bias = in_.BiasGradient(pass);
    core_.Backward(pass, views.core,
                   {inputs,
                    Apart(views.d_projected),
                    Apart(spec_.block.rotary ? Tensor() : d_bias),
                    gradients.d_output,
                    {.pair = views.window.gradient_sums()}},
                   halves);
    halves.Input([&] {
      rotary_.Backward(pass, views.rotary, views.d_projected);
      if (spec_.block.rotary && d_bias) pass.backend.AddRows(views.d_projected, d_bias);
    });
    halves.Weight([&] { in_.BackwardWeight(pass, gradients.input, views.d_projected); });
    halves.Input([&] {
      in_.BackwardInput(
          pass,
          {.dy = views.d_projected, .dx = gradients.d_input, .accumulate = gradients.accumulate});
    });
  }

 private:
  struct Views {
    Tensor projected;
    Tensor d_projected;
    Rotary::Views rotary;
    AttentionCore::Views core;
    WindowKeys window;
  };
  Views Bind(Binder& memory) const {
    return {memory.Operand(kFromForward, in_.width()), memory.Operand(kFromBackward, in_.width()),
            rotary_.Bind(memory), core_.Bind(memory), WindowKeys(spec_, pair_width(), memory)};
  }
  int pair_width() const { return in_.width() - core_.width(); }
  QueriesAndPairs Apart(const Tensor& fused) const {
    return {fused.Cols(0, core_.width()), fused.Cols(core_.width(), pair_width())};
  }

  const ModelSpec& spec_;
  Projection in_;
  Rotary rotary_;
  AttentionCore core_;
};

class CrossAttention final : public Branch {
 public:
  explicit CrossAttention(const SublayerPlace& place)
      : queries_(place, place.spec.hidden, {Queries(place)}),
        pair_(place, place.spec.hidden, {Keys(place), Values(place)}),
        core_(place, Stack::kEncoder) {}

  Arithmetic ArithmeticFor(Lengths lengths) const override {
    return core_.ArithmeticFor(lengths.own, lengths.source,
                               lengths.own * queries_.weights() + lengths.source * pair_.weights());
  }
  CacheWidths cache_widths() const override { return {.source = pair_.width()}; }
  void Reserve(Binder& memory) const override { Bind(memory); }
  Tensor OutputBiasGradient(const Pass& pass) const override {
    return core_.out().BiasGradient(pass);
  }

  void Forward(const Pass& pass, Binder& memory, const Tensor& input,
               const Tensor& output) const override {
    Views views = Bind(memory);
    queries_.Forward(pass, {.x = input, .y = views.inputs.queries});
    Tensor& pair = views.inputs.pair;
    if (pass.memory.rows > 0) pair_.Forward(pass, {.x = pass.memory, .y = pair});
    const LayerCache* cache = core_.CacheIn(pass);
    if (cache == nullptr)
      return core_.Forward(pass, core_.Args(pass, views.core, views.inputs), output);

    const Decoding& decoding = *pass.decoding;
    pass.backend.CopyRows({decoding.sources.moves, decoding.sources.count, pair, cache->source});
    // After a search's first pass the encoder has no rows.
    if (pass.memory.rows == 0) pair = cache->source;
    AttentionArgs args = core_.Args(pass, views.core, views.inputs);
    args.batch = decoding.searches.header;
    args.queries = decoding.searches.rows;
    args.query_windows = decoding.searches.windows;
    core_.Forward(pass, args, output);
  }

  void Backward(const Pass& pass, Binder& memory, const BranchGradients& gradients,
                Halves& halves) const override {
    const Views views = Bind(memory);
    const QueriesAndPairs d_biases = {queries_.BiasGradient(pass), pair_.BiasGradient(pass)};
    core_.Backward(pass, views.core, {views.inputs, views.d_inputs, d_biases, gradients.d_output},
                   halves);
    halves.Weight([&] {
      queries_.BackwardWeight(pass, gradients.input, views.d_inputs.queries);
      pair_.BackwardWeight(pass, pass.memory, views.d_inputs.pair);
    });
    halves.Input([&] {
      // Every layer adds into one running sum. A sum for each stage would depend on the partition.
      pair_.BackwardInput(pass, {.dy = views.d_inputs.pair,
                                 .dx = pass.RowsOf(pass.scratch.d_flow.memory, Stack::kEncoder),
                                 .accumulate = true});
      queries_.BackwardInput(pass, {.dy = views.d_inputs.queries,
                                    .dx = gradients.d_input,
                                    .accumulate = gradients.accumulate});
    });
  }

 private:
  struct Views {
    QueriesAndPairs inputs;
    QueriesAndPairs d_inputs;
    AttentionCore::Views core;
  };
  Views Bind(Binder& memory) const {
    const auto take = [&](Lifetime lifetime) {
      return QueriesAndPairs{memory.Operand(lifetime, queries_.width()),
                             memory.SourceOperand(lifetime, pair_.width())};
    };
    return {take(kFromForward), take(kFromBackward), core_.Bind(memory)};
  }

  Projection queries_;
  Projection pair_;
  AttentionCore core_;
};

}  // namespace

std::unique_ptr<Branch> MakeSelfAttention(const SublayerPlace& place) {
  return std::make_unique<SelfAttention>(place);
}

std::unique_ptr<Branch> MakeCrossAttention(const SublayerPlace& place) {
  return std::make_unique<CrossAttention>(place);
}

}  // namespace deeppipe
