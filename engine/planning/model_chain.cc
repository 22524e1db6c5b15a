#include "engine/planning/model_chain.h"

#include <algorithm>
#include <utility>

#include "engine/planning/estimate.h"
#include "engine/shards.h"
#include "engine/stages.h"
#include "model/description.h"
#include "model/pass/decoding.h"
#include "model/section.h"
#include "model/working_memory.h"

namespace deeppipe {
namespace {

// On a CPU the program shares the memory of the model. These are measured: what a rank's code,
// libraries and MPI keep resident, and the name and the views that go with each tensor.
constexpr int64_t kProgramBytes = int64_t{20} << 20;
constexpr int64_t kBytesPerTensor = 256;

// An owner has the moments, and in bf16 the weights in fp32 too. This counts those over the
// weights.
double OwnerCopies(const ModelSpec& spec) {
  const double trained =
      static_cast<double>(CountTrainedNumbers(spec)) / static_cast<double>(CountParameters(spec));
  return spec.precision == DType::kBf16 ? trained : trained - 1;
}

int64_t StateBytes(const ModelSpec& spec, const ChainOptions& options, const TensorTable& table) {
  const auto owned = [&](int64_t elements) {
    return options.training ? CeilDiv(elements, options.replicas) * kFloatBytes : 0;
  };
  return table.size() * Parameters::BytesPerElement({spec.precision, options.training}) +
         (spec.precision == DType::kBf16 ? 3 : 2) * owned(table.size()) - owned(table.muon_count());
}

int64_t ScratchBytes(const ModelSpec& spec, const ScratchOptions& options) {
  Arena counter;
  BindScratch(counter, spec, options);
  return counter.used();
}

// A replica updates its share. It also adds up that share's gradients and clears the other shares',
// which together move about as much as a copy does.
double OptimizerSeconds(const proto::Costs& costs, const ChainOptions& options, int64_t elements) {
  const double own = 1.0 / options.replicas;
  const double other = kFloatBytes * costs.copy_seconds_per_byte();
  return static_cast<double>(elements) *
         (own * costs.optimizer_seconds_per_parameter() + (1 - own) * other);
}

void AddTimes(const proto::PassSeconds& seconds, Unit& unit) {
  // Splitting cannot save time, so a measurement that says so is noise, and is averaged away.
  const double split = seconds.input_gradient() + seconds.weight_gradient();
  const double backward = std::min(seconds.backward(), (seconds.backward() + split) / 2);
  const double weight = std::min(seconds.weight_gradient(), backward);
  unit.forward_seconds += seconds.forward();
  unit.input_gradient_seconds += backward - weight;
  unit.weight_gradient_seconds += weight;
  unit.forward_growth += seconds.forward_growth();
  unit.backward_growth += seconds.backward_growth();
  unit.split_seconds += std::max(0.0, split - backward);
  unit.recompute_seconds += std::max(0.0, seconds.recomputed() - seconds.forward() - backward);
}

// Asks the code that will bind the memory how much it needs.
Unit SizesOf(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options,
             int index) {
  TensorTable table(spec);
  const Section section(spec, {index, 1}, table);
  Unit unit = {.state_bytes = StateBytes(spec, options, table),
               .overhead_bytes = options.on_gpu ? 0 : kBytesPerTensor * std::ssize(table.tensors()),
               .uses_tied = !table.lookups().empty(),
               .run_bytes = section.WindowBytes()};
  if (!options.training) return unit;
  unit.optimizer_seconds = OptimizerSeconds(costs, options, table.size());
  unit.parameter_bytes = table.size() * kFloatBytes;
  unit.entry_bytes = section.EntryBytes();
  unit.activation_bytes = section.KeptBytes(Mode::kTrain) - unit.entry_bytes;
  unit.recompute_activation_bytes = section.KeptBytes(Mode::kRecompute) - unit.entry_bytes;
  unit.gradient_bytes = section.GradientBytes();
  return unit;
}

// A decoder layer's, for one batch of validation's searches.
int64_t CacheBytes(ModelSpec spec, const ChainOptions& options) {
  if (options.validation_beam == 0) return 0;
  spec.capacity = options.evaluated_tokens;
  Arena counter;
  BindCaches(counter, spec, MostCacheRows(spec, options.validation_beam, spec.capacity),
             [](int layer) { return layer == 0; });
  return counter.used();
}

Unit DescribeLayerOrEmbedding(const ModelSpec& spec, const proto::Costs& costs,
                              const ChainOptions& options, int index) {
  constexpr int kKernelsPerSublayer = 4;  // In each of F, B and W, as a mean.
  Unit unit = SizesOf(spec, costs, options, index);
  const int layer = index - spec.layer_units().first;
  if (index == 0 || (spec.depth.has_both() && layer == spec.depth.encoder)) {
    AddTimes(costs.embedding(), unit);
  }
  if (index == 0) return unit;
  const bool encodes = layer < spec.depth.encoder;
  const LayerId id = encodes ? LayerId{Stack::kEncoder, layer}
                             : LayerId{Stack::kDecoder, layer - spec.depth.encoder};
  AddTimes(AtOwnDepth(encodes ? costs.encoder_layer() : costs.decoder_layer(), spec, id, costs,
                      options.on_gpu),
           unit);
  if (!encodes) unit.overhead_bytes += CacheBytes(spec, options);
  const ModelDescription model(spec);
  const Stack stack = id.stack;
  unit.graph_bytes = (kKernelsPerSublayer * std::ssize(model.layer(stack)) +
                      spec.scheme(stack).WorkIn(id.index).operations) *
                     options.graph_bytes_per_kernel;
  if (!options.training) return unit;
  unit.optimizer_seconds +=
      (encodes ? costs.encoder_muon_seconds() : costs.decoder_muon_seconds()) / options.replicas;
  unit.overhead_bytes += MuonLaunches(model.muon_shapes(stack), options.on_gpu) *
                         options.graph_bytes_per_kernel / options.replicas;
  return unit;
}

// A slice as it is in any stage but the last, where it has an F of its own and keeps its
// exponentials. The head's costs are those of the last stage, which does everything in B.
Unit DescribeSlice(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options,
                   int logit_rows, int slice) {
  constexpr double kForwardShare = 0.4;  // One product of three, and the exponentials.
  constexpr double kWeightShare = 0.25;  // Another product.
  Unit unit = SizesOf(spec, costs, options, spec.slice_units().first + slice);
  const int tokens = spec.Slice(slice).count;
  if (spec.share_embeddings) unit.tied_bytes = int64_t{tokens} * spec.hidden * kFloatBytes;
  unit.graph_bytes = 3 * CeilDiv(spec.capacity, logit_rows) * options.graph_bytes_per_kernel;
  // With recomputation a slice keeps only the head's input. A stage keeps that once, however many
  // slices it has.
  if (slice > 0) {
    unit.entry_bytes = unit.recompute_activation_bytes;
    unit.activation_bytes -= unit.entry_bytes;
    unit.recompute_activation_bytes = 0;
  }
  Unit head;
  AddTimes(costs.head(), head);
  const double seconds =
      (head.input_gradient_seconds + head.weight_gradient_seconds) * tokens / spec.vocabulary;
  unit.recompute_seconds = kForwardShare * seconds;
  unit.forward_seconds = (slice == 0 ? head.forward_seconds : 0) + unit.recompute_seconds;
  unit.weight_gradient_seconds = kWeightShare * seconds;
  unit.input_gradient_seconds = seconds - unit.recompute_seconds - unit.weight_gradient_seconds;
  return unit;
}

// In training, the last stage does all of a slice's work in B, and has scratch for its
// exponentials in place of a slot.
Unit InLastStage(Unit slice, int64_t scratch_bytes) {
  const double moved = std::exchange(slice.recompute_seconds, 0);
  slice.forward_seconds = std::max(0.0, slice.forward_seconds - moved);
  slice.input_gradient_seconds += moved + std::exchange(slice.weight_gradient_seconds, 0);
  slice.activation_bytes = slice.recompute_activation_bytes;
  slice.overhead_bytes += scratch_bytes;
  return slice;
}

// Adds what one set of stages needs on a rank, beside its slots.
void AddScratch(const ModelSpec& spec, bool training, int logit_rows, Chain& chain) {
  const int64_t without_head = ScratchBytes(spec, {training, 0});
  chain.rank_overhead_bytes += without_head + Stages::SlotOverheadBytes(spec);
  chain.tail_overhead_bytes += ScratchBytes(spec, {training, logit_rows}) - without_head;
}

void AddOverheads(const ModelSpec& spec, const ChainOptions& options, Chain& chain) {
  ModelSpec evaluated = spec;
  evaluated.capacity = std::max(spec.capacity, options.evaluated_tokens);
  const BackendNeeds needs = NeedsOf(evaluated, options.on_gpu, options.threads);
  chain.rank_overhead_bytes = needs.workspace_bytes;
  if (options.training)
    chain.rank_overhead_bytes += ModelDescription(spec).MuonBytes(options.on_gpu);
  AddScratch(spec, options.training, NeedsOf(spec, options.on_gpu, 1).logit_rows, chain);
  if (evaluated.capacity > spec.capacity) AddScratch(evaluated, false, needs.logit_rows, chain);
  if (options.evaluated_tokens > 0)
    chain.evaluation_scale = 1.0 * evaluated.capacity / spec.capacity;
  // A batch of validation's searches has a message of its own, which is largest at one of these.
  if (options.validation_beam > 0) {
    chain.rank_overhead_bytes +=
        std::max(FlowBytesInto(evaluated, evaluated.layer_units().end() - 1, Heading::kForward),
                 FlowBytesInto(evaluated, evaluated.units() - 1, Heading::kForward));
  }
  if (options.on_gpu) return;
  // Two steps' micro-batches are held at a time.
  chain.rank_overhead_bytes += kProgramBytes + 2 * CeilDiv(options.microbatches, options.replicas) *
                                                   Batch::Bytes(spec.capacity, spec.window_slices);
}

void KeepOnlyForward(std::vector<Unit>& units) {
  for (Unit& unit : units) {
    unit.input_gradient_seconds = unit.weight_gradient_seconds = 0;
    unit.split_seconds = unit.recompute_seconds = unit.backward_growth = 0;
  }
}

Unit WithBoundary(Unit unit, const ModelSpec& spec, int index) {
  unit.boundary_bytes = FlowBytesInto(spec, index + 1, Heading::kBackward);
  unit.gradient_only_bytes =
      unit.boundary_bytes - FlowBytesInto(spec, index + 1, Heading::kForward);
  unit.settled_bytes = SettledBytesInto(spec, index + 1);
  return unit;
}

std::vector<int64_t> ShardCutsOf(const ModelSpec& spec) {
  std::vector<int64_t> cuts = {0};
  std::vector<int64_t> own;
  for (int index = 0; index < spec.units(); ++index) {
    if (!RepeatsTheUnitBefore(spec, index)) {
      TensorTable table(spec);
      const Section section(spec, {index, 1}, table);
      own = ShardCuts(table, {0, static_cast<int>(table.segments().size())});
    }
    const int64_t start = cuts.back();
    for (const int64_t cut : std::span(own).subspan(1)) cuts.push_back(start + cut * kFloatBytes);
  }
  return cuts;
}

}  // namespace

Chain ModelChain(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options) {
  Chain chain = {.lead = spec.layer_units().first,
                 .training = options.training,
                 .copy_seconds_per_byte = costs.copy_seconds_per_byte(),
                 .rank_overhead_seconds =
                     costs.packing_seconds_per_token() * spec.capacity * options.microbatches,
                 .slot_overhead_bytes = Stages::SlotOverheadBytes(spec),
                 .run_length = spec.window_slices,
                 .weight_share = 1.0 * SizeOf(spec.precision) / kFloatBytes};
  if (options.training) chain.sharding.owner_copies = OwnerCopies(spec);
  if (options.training && options.replicas > 1) chain.sharding.cuts = ShardCutsOf(spec);
  for (int index = 0; index < spec.layer_units().end(); ++index) {
    chain.units.push_back(RepeatsTheUnitBefore(spec, index)
                              ? chain.units.back()
                              : DescribeLayerOrEmbedding(spec, costs, options, index));
    chain.units.back() = WithBoundary(chain.units.back(), spec, index);
  }
  const int logit_rows = NeedsOf(spec, options.on_gpu, 1).logit_rows;
  const int64_t slice_scratch =
      ScratchBytes(spec, {true, logit_rows, 2}) - ScratchBytes(spec, {true, logit_rows, 1});
  for (int slice = 0; slice < spec.slices(); ++slice) {
    // The last slice is always in the last stage, and the tail's overhead has scratch for one.
    const bool is_last = slice + 1 == spec.slices();
    const Unit earlier = WithBoundary(DescribeSlice(spec, costs, options, logit_rows, slice), spec,
                                      spec.slice_units().first + slice);
    const Unit last =
        options.training ? InLastStage(earlier, is_last ? 0 : slice_scratch) : earlier;
    chain.units.push_back(is_last ? last : earlier);
    chain.tail_in_last_stage.push_back(last);
  }
  AddOverheads(spec, options, chain);
  if (!options.training) {
    KeepOnlyForward(chain.units);
    KeepOnlyForward(chain.tail_in_last_stage);
  }
  return chain;
}

}  // namespace deeppipe
