#include "model/sublayer.h"

#include <string>

#include "model/decoding.h"
#include "model/dropout_sites.h"
#include "model/layer_name.h"
#include "model/observer.h"

namespace deeppipe {
namespace {

using enum SublayerKind;

struct QueryKeyValue {
  Tensor q;
  Tensor k;
  Tensor v;
};

// Keys and values follow the queries, unless they have a tensor of their own.
QueryKeyValue Split(const Tensor& projected, const Tensor& key_value, int hidden) {
  const Tensor pair = key_value ? key_value : projected.Cols(hidden, 2 * hidden);
  return {projected.Cols(0, hidden), pair.Cols(0, hidden), pair.Cols(hidden, hidden)};
}

}  // namespace

Sublayer::Sublayer(const SublayerShape& shape, int layer, ParameterLayout& layout)
    : shape_(shape),
      layer_(layer),
      alpha_(static_cast<float>(shape.spec.norm(shape.stack).alpha)),
      dropout_site_(SublayerSite(shape.stack, layer, static_cast<int>(shape.kind))) {
  const ModelSpec& spec = shape.spec;
  const Norm& norm = spec.norm(shape.stack);
  const ByRole rates = spec.RateScales(shape.stack);
  const double gain = norm.shrinks_low_layers ? 1.0 / (spec.depth.of(shape.stack) - layer) : 1;
  const double beta = gain * norm.beta;
  const std::string prefix = LayerName{shape.stack, layer}.Prefix();

  std::string name;
  if (shape.kind == kFeedForward) {
    name = prefix + "final";
    in_ = {
        {{prefix + "ffn.fc1", beta, rates.branch, rates.branch}}, {spec.hidden, spec.ffn}, layout};
    out_ = {
        {{prefix + "ffn.fc2", beta, rates.branch, rates.stream}}, {spec.ffn, spec.hidden}, layout};
  } else {
    name = prefix + (shape.kind == kSelfAttention ? "self_attn" : "encoder_attn");
    const ProjectionShape square = {spec.hidden, spec.hidden};
    const ProjectionSlice q = {name + ".q_proj", gain};
    const ProjectionSlice k = {name + ".k_proj", gain};
    const ProjectionSlice v = {name + ".v_proj", beta, rates.branch, rates.branch};
    if (shape.kind == kSelfAttention) {
      in_ = {{q, k, v}, square, layout};
    } else {
      in_ = {{q}, square, layout};
      key_value_ = {{k, v}, square, layout};
    }
    out_ = {{{name + ".out_proj", beta, rates.branch, rates.stream}}, square, layout};
  }

  const auto stream_rate = static_cast<float>(rates.stream);
  if (norm.form == Norm::Form::kGated) {
    gate_ = layout.Add({{.name = name + "_gate", .shape = {1}, .lr_scale = stream_rate}});
  } else {
    (norm.form == Norm::Form::kBefore ? norm_before_ : norm_after_) =
        LayerNorm(name + "_layer_norm", spec, stream_rate, layout);
  }
}

Dropout Sublayer::BranchDropout(const Pass& pass) const {
  return pass.DropoutAt(dropout_site_, shape_.spec.dropout);
}

AttentionArgs Sublayer::AttentionOf(const Pass& pass, const SublayerKept& kept) const {
  const auto [q, k, v] = Split(kept.projected, kept.key_value, shape_.spec.hidden);
  const bool self = shape_.kind == kSelfAttention;
  return {.batch = pass.batch.header,
          .queries = pass.batch.side(shape_.stack).sentences,
          .keys = pass.batch.side(self ? shape_.stack : Stack::kEncoder).sentences,
          .heads = shape_.spec.heads,
          .causal = self && shape_.stack == Stack::kDecoder,
          .dropout = pass.DropoutAt(dropout_site_ + 1, shape_.spec.attention_dropout),
          .q = q,
          .k = k,
          .v = v,
          .out = kept.inner,
          .log_sum = kept.log_sum};
}

void Sublayer::AttendToCache(const Pass& pass, const SublayerKept& kept) const {
  const Decoding& decoding = *pass.decoding;
  const bool self = shape_.kind == kSelfAttention;
  const Tensor& cache = self ? decoding.caches[layer_].history : decoding.caches[layer_].source;
  const int hidden = shape_.spec.hidden;
  AttentionArgs args = AttentionOf(pass, kept);
  args.k = cache.Cols(0, hidden);
  args.v = cache.Cols(hidden, hidden);
  if (self) {
    args.keys = decoding.histories;
    pass.backend.CopyRows({decoding.inherited.moves, decoding.inherited.count, cache, cache});
    pass.backend.CopyRows({decoding.appended.moves, decoding.appended.count,
                           kept.projected.Cols(hidden, 2 * hidden), cache});
  } else if (pass.memory.rows > 0) {
    key_value_.Forward(pass, {.x = pass.memory, .y = cache.Rows(0, pass.memory.rows)});
  }
  pass.backend.Attention(args);
}

void Sublayer::Show(const Pass& pass, const SublayerKept& kept) const {
  const bool attends = shape_.kind != kFeedForward;
  const AttentionArgs attention = attends ? AttentionOf(pass, kept) : AttentionArgs{};
  pass.observer->AfterSublayer({.stack = shape_.stack,
                                .layer = layer_,
                                .stream = pass.Stream(shape_.stack),
                                .inverse_deviation = kept.norm.inverse_deviation,
                                .attention = attends ? &attention : nullptr});
}

void Sublayer::InnerForward(const Pass& pass, const SublayerKept& kept) const {
  if (shape_.kind == kFeedForward) {
    in_.Forward(pass, {.x = kept.input,
                       .activation = shape_.spec.activation,
                       .y = kept.inner,
                       .pre_activation = kept.projected});
    return;
  }
  in_.Forward(pass, {.x = kept.input, .y = kept.projected});
  if (pass.decoding != nullptr && shape_.stack == Stack::kDecoder) {
    AttendToCache(pass, kept);
    return;
  }
  if (shape_.kind == kCrossAttention) {
    key_value_.Forward(pass, {.x = pass.memory, .y = kept.key_value});
  }
  pass.backend.Attention(AttentionOf(pass, kept));
}

void Sublayer::Forward(const Pass& pass, const SublayerKept& kept, const Tensor& next_input) const {
  const Tensor stream = pass.Stream(shape_.stack);
  if (norm_before_) {
    norm_before_.Forward(pass, kept.norm, {.residual = stream, .operand = kept.input});
  }
  InnerForward(pass, kept);
  const Tensor branch = kept.branch ? kept.branch : pass.RowsOf(pass.scratch.branch, shape_.stack);
  out_.Forward(pass, {.x = kept.inner, .y = branch});
  norm_after_.Forward(pass, kept.norm,
                      {.residual = stream,
                       .alpha = alpha_,
                       .branch = branch,
                       .dropout = BranchDropout(pass),
                       .gate = pass.parameters.Weight(gate_),
                       .out = stream,
                       .operand = next_input});
  if (pass.observer != nullptr) Show(pass, kept);
}

void Sublayer::InnerBackward(const Pass& pass, const SublayerKept& kept,
                             const SublayerGradients& gradients) const {
  if (shape_.kind == kFeedForward) {
    out_.BackwardInput(pass, {.dy = gradients.branch,
                              .activation = shape_.spec.activation,
                              .kept = kept.projected ? kept.projected : kept.inner,
                              .dx = gradients.projected});
    return;
  }
  const Tensor d_context = pass.RowsOf(pass.scratch.d_context, shape_.stack);
  out_.BackwardInput(pass, {.dy = gradients.branch, .dx = d_context});
  const auto [dq, dk, dv] = Split(gradients.projected, gradients.key_value, shape_.spec.hidden);
  pass.backend.AttentionBackward(
      {.forward = AttentionOf(pass, kept), .d_out = d_context, .dq = dq, .dk = dk, .dv = dv});
}

void Sublayer::NormBackward(const Pass& pass, const SublayerKept& kept,
                            const SublayerGradients& gradients) const {
  const Tensor d_stream = pass.StreamGradient(shape_.stack);
  norm_after_.Backward(pass, kept.norm,
                       {.d_out = d_stream,
                        .alpha = alpha_,
                        .dropout = BranchDropout(pass),
                        .gate = pass.parameters.Weight(gate_),
                        .branch = kept.branch,
                        .d_residual = d_stream,
                        .d_branch = gradients.branch,
                        .d_gate = pass.parameters.Gradient(gate_)});
}

void Sublayer::InputBackward(const Pass& pass, const SublayerKept& kept,
                             const SublayerGradients& gradients) const {
  if (shape_.kind == kCrossAttention) {
    // One running sum, layer by layer: a partial sum per stage would depend on the partition.
    key_value_.BackwardInput(pass, {.dy = gradients.key_value,
                                    .dx = pass.RowsOf(pass.scratch.d_flow.memory, Stack::kEncoder),
                                    .accumulate = true});
  }
  const Tensor d_stream = pass.StreamGradient(shape_.stack);
  if (!norm_before_) {
    in_.BackwardInput(pass, {.dy = gradients.projected, .dx = d_stream, .accumulate = true});
    return;
  }
  const Tensor d_normed = pass.RowsOf(pass.scratch.d_normed, shape_.stack);
  in_.BackwardInput(pass, {.dy = gradients.projected, .dx = d_normed});
  norm_before_.Backward(pass, kept.norm,
                        {.d_out = d_normed, .d_residual = d_stream, .accumulate = true});
}

void Sublayer::InputWeightsBackward(const Pass& pass, const SublayerKept& kept,
                                    const SublayerGradients& gradients) const {
  in_.BackwardWeight(pass, kept.input, gradients.projected);
  if (shape_.kind == kCrossAttention) {
    key_value_.BackwardWeight(pass, pass.memory, gradients.key_value);
  }
}

void Sublayer::BackwardInput(const Pass& pass, const SublayerKept& kept,
                             const SublayerGradients& gradients) const {
  NormBackward(pass, kept, gradients);
  InnerBackward(pass, kept, gradients);
  InputBackward(pass, kept, gradients);
}

void Sublayer::BackwardWeight(const Pass& pass, const SublayerKept& kept,
                              const SublayerGradients& gradients) const {
  pass.backend.Beside([&] { out_.BackwardWeight(pass, kept.inner, gradients.branch); });
  InputWeightsBackward(pass, kept, gradients);
  pass.backend.Rejoin();
}

void Sublayer::Backward(const Pass& pass, const SublayerKept& kept,
                        const SublayerGradients& gradients) const {
  NormBackward(pass, kept, gradients);
  pass.backend.Beside([&] { out_.BackwardWeight(pass, kept.inner, gradients.branch); });
  InnerBackward(pass, kept, gradients);
  pass.backend.Beside([&] { InputWeightsBackward(pass, kept, gradients); });
  InputBackward(pass, kept, gradients);
  pass.backend.Rejoin();  // The next sublayer reuses `gradients`.
}

}  // namespace deeppipe
