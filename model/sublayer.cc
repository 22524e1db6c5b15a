#include "model/sublayer.h"

#include <iterator>
#include <utility>

#include "model/branch/attention.h"
#include "model/choices.h"
#include "model/pass/observer.h"
#include "model/spec/dropout_sites.h"

namespace deeppipe {
namespace {

struct SublayerKind {
  const char* name;  // As torchscale names its LayerNorm, without "_layer_norm".
  std::unique_ptr<Branch> (*make)(const SublayerPlace&);
  bool reads_encoder = false;
};

// A layer runs these in order. A kind's place in this list also numbers its dropout, so a change of
// the order changes the masks of every run.
constexpr SublayerKind kKinds[] = {
    {.name = "self_attn", .make = MakeSelfAttention},
    {.name = "encoder_attn", .make = MakeCrossAttention, .reads_encoder = true},
    {.name = "final", .make = MakeFeedForward},
};

}  // namespace

void Sublayer::AddLayer(const ModelSpec& spec, LayerId layer, TensorTable& table,
                        std::vector<Sublayer>& sublayers) {
  const bool has_encoder_below = layer.stack == Stack::kDecoder && spec.depth.has_both();
  const bool is_last_layer = layer.Number(spec.depth) + 1 == spec.depth.total();
  int number = layer.index * spec.depth.SublayersInLayerOf(layer.stack);
  for (int kind = 0; kind < std::ssize(kKinds); ++kind) {
    if (kKinds[kind].reads_encoder && !has_encoder_below) continue;
    const uint32_t site = SublayerSite(layer, kind);
    const bool ends_model = is_last_layer && kind + 1 == std::ssize(kKinds);
    const SublayerPlace place = {spec,     table,      layer,   kKinds[kind].name,
                                 site + 1, ends_model, number++};
    sublayers.push_back(Sublayer(place, kKinds[kind].make(place), site));
  }
}

Sublayer::Sublayer(const SublayerPlace& place, std::unique_ptr<Branch> branch,
                   uint32_t dropout_site)
    : spec_(place.spec),
      layer_(place.layer),
      dropout_site_(dropout_site),
      branch_(std::move(branch)),
      residual_(spec_.scheme(layer_.stack).make(place)),
      parameters_end_(place.table.size()) {
  Binder counter = Bind(Binder(spec_, layer_.stack)).branch;
  branch_->Reserve(counter);
  bytes_ = counter.used();
}

Sublayer::Views Sublayer::Bind(Binder memory) const {
  using enum Lifetime;
  const bool kept = residual_->passes_stream_on();
  const Tensor input = memory.Operand(kept ? kFromForward : kWithinPass, spec_.hidden);
  const int64_t mask_bytes =
      spec_.dropout > 0 ? spec_.capacity * Dropout::MaskBytes(spec_.hidden) : 0;
  // A braced list is evaluated in order, so each binder starts after the tensors.
  Views views = {input,
                 kept ? input : memory.Operand(kFromBackward, spec_.hidden),
                 memory.Operand(kFromBackward, spec_.hidden),
                 memory.Bytes(kFromForward, mask_bytes),
                 memory,
                 memory};
  residual_->Reserve(views.branch);
  return views;
}

Sublayer::Views Sublayer::Bind(const Pass& pass, Memory memory) const {
  memory.within_pass = pass.scratch.within_pass;
  return Bind(Binder(spec_, layer_.stack, pass.batch, memory));
}

Dropout Sublayer::DropoutOf(const Pass& pass, const Views& views) const {
  Dropout dropout = pass.DropoutAt(dropout_site_, spec_.dropout);
  dropout.kept_mask = reinterpret_cast<uint8_t*>(views.mask.data());
  return dropout;
}

Tensor Sublayer::StreamInput(const Pass& pass, std::span<std::byte> kept) const {
  Views views = Bind(pass, {kept});
  return residual_->passes_stream_on() ? views.input : residual_->StreamOperand(views.residual);
}

void Sublayer::Forward(const Pass& pass, const Memory& memory, const Tensor& next_input,
                       Unfinished& unfinished) const {
  Views views = Bind(pass, memory);
  const auto run = [&](const Tensor& output) {
    branch_->Forward(pass, views.branch, views.input, output);
  };
  residual_->Forward(pass, views.residual,
                     {.input = views.input,
                      .output = pass.RowsOf(pass.scratch.branch_output, layer_.stack),
                      .next_input = next_input,
                      .dropout = DropoutOf(pass, views),
                      .run = run,
                      .unfinished = unfinished});
  if (pass.observer == nullptr) return;
  unfinished.Finish(pass.backend);
  pass.observer->AfterSublayer(layer_, residual_->Stream(pass, layer_.stack));
}

void Sublayer::Backward(const Pass& pass, Halves::Wanted wanted, const Memory& memory,
                        Unfinished& unfinished) const {
  Views views = Bind(pass, memory);
  Halves halves(pass.backend, wanted);
  const auto run = [&](const Tensor& d_input, bool accumulate) {
    branch_->Backward(pass, views.branch,
                      {views.backward_input, views.d_output, d_input, accumulate}, halves);
  };
  if (wanted == Halves::Wanted::kWeight) {
    run({}, false);
  } else {
    residual_->Backward(pass, views.residual,
                        {.input = views.backward_input,
                         .d_output = views.d_output,
                         .d_output_bias = branch_->OutputBiasGradient(pass),
                         .dropout = DropoutOf(pass, views),
                         .run = run,
                         .unfinished = unfinished});
  }
  // The next sublayer may reuse the memory of the gradients.
  if (wanted != Halves::Wanted::kInput) pass.backend.Rejoin();
}

}  // namespace deeppipe
