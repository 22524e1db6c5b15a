#include "engine/planning/estimate.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/description.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/sizes.h"

namespace deeppipe {
namespace {

// The time of a floating-point operation in a product, of a byte through memory, and of a launch.
struct Prices {
  double flop = 0;
  double byte = 0;
  double launch = 0;
  // Attention's forward pass costs this for each operation, and for each element that it writes.
  double attention_flop = 0;
  double attention_element = 0;
  double attention_backward = 2;  // As a multiple of the forward pass.
  bool on_gpu = false;
};

Prices PricesOn(const EstimatedDevice& device, const ModelSpec& spec) {
  const DType precision = spec.precision;
  const proto::Rates& rates = device.rates;
  const double speedup = device.on_gpu ? 1 : std::pow(device.threads, 0.8);
  const double fp32_flop = 1e-12 / rates.fp32_tflops() / speedup;
  Prices prices = {
      .flop = precision == DType::kBf16 ? 1e-12 / rates.bf16_tflops() / speedup : fp32_flop,
      .byte = 1e-9 / rates.memory_gb_per_second() / speedup,
      .launch = 1e-6 * rates.launch_microseconds(),
      .on_gpu = device.on_gpu};
  // A GPU's kernel rereads all keys for every few queries. A CPU's works in fp32.
  prices.attention_flop = device.on_gpu ? 16 * prices.flop : 1.6 * fp32_flop;
  prices.attention_element = device.on_gpu ? 10 * prices.byte : 200 * fp32_flop;
  // Tiles for long sequences multiply nearly as a product does. A GPU's figures are a guess.
  const bool tiled =
      spec.long_sequences && spec.attention_dropout == 0 &&
      (!device.on_gpu || (precision == DType::kBf16 && cuda::HasLongKernels(spec.head_dim)));
  if (tiled) {
    prices.attention_flop = device.on_gpu ? 2 * prices.flop : prices.flop + 0.25 * fp32_flop;
    prices.attention_backward = device.on_gpu ? 3.5 : 2.4;
  }
  return prices;
}

// A GPU computes every row of a micro-batch, and a CPU only those that hold tokens.
double RowsOf(const ModelSpec& spec, double fill, const Prices& prices) {
  return spec.capacity * (prices.on_gpu ? 1 : fill);
}

// `reread` is the part of W that an unsplit backward saves, by finding its inputs in cache.
proto::PassSeconds Passes(double forward, double input, double weight, double reread = 0) {
  proto::PassSeconds seconds;
  seconds.set_forward(forward);
  seconds.set_input_gradient(input);
  seconds.set_weight_gradient(weight + reread);
  seconds.set_backward(input + weight);
  seconds.set_recomputed(forward + seconds.backward());
  return seconds;
}

// What F and B of a slice cost beside their attention. Both join its keys with the earlier ones, B
// adds into those keys' gradients, and a GPU joins the parts into which it has divided the keys.
std::pair<double, double> SliceSeconds(const ModelSpec& spec, int pair_width, double length,
                                       const Prices& prices) {
  if (!spec.sliced() || pair_width == 0) return {0, 0};
  const double earlier = length / 2 * (1 - 1.0 / spec.window_slices);
  const auto operand = static_cast<double>(SizeOf(spec.precision));
  double both = 2 * (earlier + spec.capacity) * pair_width * operand * prices.byte + prices.launch;
  const int parts = cuda::KeyParts(spec.capacity, spec.window_rows(), spec.attended());
  if (prices.on_gpu && parts > 1) {
    both += 8.0 * parts * spec.capacity * spec.attended() * prices.byte + prices.launch;
  }
  return {both, both + 8 * earlier * pair_width * prices.byte};
}

// A sample of its layers stands for a deep stack.
SchemeWork MeanWork(const ModelSpec& spec, Stack stack) {
  const int64_t layers = spec.depth.of(stack);
  const int64_t count = std::min<int64_t>(layers, 64);
  SchemeWork mean = spec.scheme(stack).WorkIn(0);
  mean.forward_floats = mean.backward_floats = 0;
  for (int64_t i = 0; i < count; ++i) {
    const SchemeWork own =
        spec.scheme(stack).WorkIn(static_cast<int>((2 * i + 1) * layers / (2 * count)));
    mean.forward_floats += own.forward_floats / static_cast<double>(count);
    mean.backward_floats += own.backward_floats / static_cast<double>(count);
  }
  return mean;
}

// A CPU finds the stream in its cache.
double SchemeFloatSeconds(double byte_seconds, bool on_gpu) {
  return kFloatBytes * byte_seconds * (on_gpu ? 1 : 0.3);
}

proto::PassSeconds EstimateLayer(const ModelSpec& spec, std::span<const Sublayer> sublayers,
                                 const SchemeWork& work, Lengths lengths, double fill,
                                 const Prices& prices) {
  const double rows = RowsOf(spec, fill, prices);
  const double share = rows / spec.capacity;
  const double elements = rows * spec.hidden;
  const double sequences = fill * spec.capacity / lengths.own;
  const double fixed =
      2 * work.multiply_adds * elements * prices.flop + work.operations * prices.launch;
  const double per_float = elements * SchemeFloatSeconds(prices.byte, prices.on_gpu);
  double forward = fixed + work.forward_floats * per_float;
  double input = 2 * fixed + work.backward_floats * per_float;
  double weight = 0;
  double reread = 0;
  double growing_forward = 0;
  double growing_input = 0;
  for (const Sublayer& sublayer : sublayers) {
    const Arithmetic sequence = sublayer.branch().ArithmeticFor(lengths);
    const double parameters = sublayer.branch().ArithmeticFor({1, 1}).projections;
    const double gemms = 2 * parameters * rows * prices.flop + 2 * prices.launch;
    const double attention_flops = 2 * sequences * (sequence.attention - sequence.masked);
    const double attention =
        attention_flops > 0 ? attention_flops * prices.attention_flop +
                                  rows * spec.attended() * prices.attention_element + prices.launch
                            : 0;
    const double kept = share * static_cast<double>(sublayer.bytes().from_forward);
    // The fp32 stream is read and written, and so is whatever the sublayer keeps.
    const double traffic =
        (8 * elements + kept + parameters * static_cast<double>(SizeOf(spec.precision))) *
            prices.byte +
        prices.launch;
    const double gradients =
        share * static_cast<double>(sublayer.bytes().from_backward) * prices.byte;
    const auto [slice_forward, slice_input] =
        SliceSeconds(spec, sublayer.branch().cache_widths().history, lengths.own, prices);
    forward += gemms + attention + traffic + slice_forward;
    input += gemms + prices.attention_backward * attention + traffic + slice_input;
    growing_forward += attention_flops * prices.attention_flop;
    growing_input += prices.attention_backward * attention_flops * prices.attention_flop;
    weight += gemms + (prices.on_gpu ? gradients : 0) + 8 * parameters * prices.byte;
    reread += prices.on_gpu ? 0 : 2 * (2 * gradients + kept * prices.byte);
  }
  proto::PassSeconds seconds = Passes(forward, input, weight, reread);
  seconds.set_recomputed(seconds.recomputed() + forward);
  if (!spec.sliced()) return seconds;
  // In a full window, attention grows evenly to twice its mean. Among short documents, a slice's
  // place matters little.
  const double slope = 2 * std::min(1.0, lengths.own / spec.window_rows()) / spec.window_slices;
  seconds.set_forward_growth(slope * growing_forward);
  seconds.set_backward_growth(slope * growing_input);
  return seconds;
}

// Muon multiplies in bf16 under any precision. A GPU's kernel for small matrices has no tensor
// cores.
double MuonSeconds(ModelSpec spec, std::span<const MuonShape> shapes,
                   const EstimatedDevice& device) {
  spec.precision = DType::kBf16;
  const Prices prices = PricesOn(device, spec);
  double seconds = static_cast<double>(MuonLaunches(shapes, device.on_gpu)) * prices.launch;
  for (const MuonShape shape : shapes) {
    const bool batched = device.on_gpu && shape.side() <= cuda::kMostBatchedSide;
    seconds += shape.Flops() * (batched ? 2e-12 / device.rates.fp32_tflops() : prices.flop);
  }
  return seconds;
}

}  // namespace

int64_t MuonLaunches(std::span<const MuonShape> shapes, bool on_gpu) {
  return (4 * kNewtonSchulzRounds + 3) * std::ranges::count_if(shapes, [&](MuonShape shape) {
           return !on_gpu || shape.side() > cuda::kMostBatchedSide;
         });
}

BackendNeeds NeedsOf(const ModelSpec& spec, bool on_gpu, int threads) {
  const Extents extents = ExtentsOf(spec);
  if (on_gpu) return {cuda::LogitRows(extents), cuda::WorkspaceBytes(extents)};
  const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
  return {backend->LogitRows(extents), threads * backend->WorkspaceBytes(extents)};
}

HeadCounts CountHead(const ModelSpec& spec, double rows, int logit_rows) {
  const double logits = rows * spec.vocabulary;
  const double blocks = std::ceil(rows / logit_rows);
  const auto operand = static_cast<double>(SizeOf(spec.precision));
  // A logit is written and read in fp32. Its exponential is written, replaced by its gradient, and
  // read by two products. Each block reads the weights twice, and adds into all of their gradient.
  // Each slice reads the input twice, and adds into its gradient.
  return {.flops = 6 * logits * spec.hidden,
          .bytes = logits * (8 + 5 * operand) + (blocks * spec.vocabulary + rows * spec.slices()) *
                                                    spec.hidden * (2 * operand + 8),
          .launches = 5 * blocks * spec.slices()};
}

proto::PassSeconds AtOwnDepth(proto::PassSeconds mean, const ModelSpec& spec, LayerId layer,
                              const proto::Costs& costs, bool on_gpu) {
  if (!spec.scheme(layer.stack).is_wide()) return mean;
  const SchemeWork own = spec.scheme(layer.stack).WorkIn(layer.index);
  const SchemeWork usual = MeanWork(spec, layer.stack);
  const double per_float = static_cast<double>(spec.plane_stride()) *
                           SchemeFloatSeconds(costs.copy_seconds_per_byte() / 2, on_gpu);
  const double forward =
      std::max((own.forward_floats - usual.forward_floats) * per_float, -mean.forward() / 2);
  const double input = std::max((own.backward_floats - usual.backward_floats) * per_float,
                                -mean.input_gradient() / 2);
  mean.set_forward(mean.forward() + forward);
  mean.set_input_gradient(mean.input_gradient() + input);
  mean.set_backward(mean.backward() + input);
  mean.set_recomputed(mean.recomputed() + 2 * forward + input);
  return mean;
}

proto::Costs EstimateCosts(const ModelSpec& spec, const proto::Sequences& sequences,
                           const EstimatedDevice& device) {
  const Prices prices = PricesOn(device, spec);
  const double rows = RowsOf(spec, sequences.target_fill(), prices);
  const double stream = 8 * rows * spec.hidden * prices.byte + prices.launch;
  // A CPU waits for each token's row of the table.
  const double lookups = stream + (prices.on_gpu ? 0 : 3.5e-7 * rows);
  const HeadCounts head = CountHead(spec, rows, NeedsOf(spec, prices.on_gpu, 1).logit_rows);
  // A CPU's cache holds a slice's logits for about half of their way.
  const double head_seconds = head.flops * prices.flop +
                              head.bytes * prices.byte * (prices.on_gpu ? 1 : 0.5) +
                              head.launches * prices.launch;
  // A model with one stack gets a cost for both, since its sample may be scaled to a model with
  // two.
  const ModelDescription model(spec);
  const auto layer_of = [&](Stack stack) {
    const bool reads_source = stack == Stack::kEncoder && spec.depth.has_both();
    const double own = reads_source ? sequences.source_length() : sequences.target_length();
    const Stack built = spec.depth.of(stack) > 0 ? stack : spec.last_stack();
    return EstimateLayer(spec, model.layer(built), MeanWork(spec, built),
                         {std::max(own, 1.0), sequences.source_length()},
                         reads_source ? sequences.source_fill() : sequences.target_fill(), prices);
  };
  proto::Costs costs;
  *costs.mutable_embedding() = Passes(lookups, lookups, 0);
  *costs.mutable_encoder_layer() = layer_of(Stack::kEncoder);
  *costs.mutable_decoder_layer() = layer_of(Stack::kDecoder);
  *costs.mutable_head() = Passes(stream, head_seconds, 0);
  costs.set_optimizer_seconds_per_parameter((prices.on_gpu ? 38 : 27) * prices.byte);
  costs.set_encoder_muon_seconds(MuonSeconds(spec, model.muon_shapes(Stack::kEncoder), device));
  costs.set_decoder_muon_seconds(MuonSeconds(spec, model.muon_shapes(Stack::kDecoder), device));
  costs.set_copy_seconds_per_byte(2 * prices.byte);
  costs.set_packing_seconds_per_token(prices.on_gpu ? 0 : 1.7e-7);
  return costs;
}

}  // namespace deeppipe
