#include "engine/planning/model_chain.h"

#include <algorithm>

#include "engine/stages.h"
#include "model/section.h"

namespace deeppipe {
namespace {

// On a CPU the program shares the memory of the model. These are measured: what a rank's code,
// libraries and MPI keep resident, and the name and the views that go with each tensor.
constexpr int64_t kProgramBytes = int64_t{20} << 20;
constexpr int64_t kBytesPerTensor = 256;

// A replica has Adam's two moments for its own shard, and room for each other replica's gradients
// of it.
int64_t OptimizerBytes(int64_t elements, int replicas) {
  return (2 + (replicas - 1)) * kFloatBytes * CeilDiv(elements, replicas);
}

int64_t StateBytes(const ModelSpec& spec, const ChainOptions& options, int64_t elements) {
  return elements * Parameters::BytesPerElement({spec.precision, options.training}) +
         (options.training ? OptimizerBytes(elements, options.replicas) : 0);
}

int64_t ScratchBytes(const ModelSpec& spec, const ScratchOptions& options) {
  Arena counter;
  Scratch::Bind(counter, spec, options);
  return counter.used();
}

// A replica updates its share. It also adds up that share's gradients, clears the other shares'
// and converts their new weights, which together move about as much as two copies do.
double OptimizerSeconds(const proto::Costs& costs, const ChainOptions& options, int64_t elements) {
  const double own = 1.0 / options.replicas;
  const double other = 2 * kFloatBytes * costs.copy_seconds_per_byte();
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
  unit.split_seconds += std::max(0.0, split - backward);
  unit.recompute_seconds += std::max(0.0, seconds.recomputed() - seconds.forward() - backward);
}

// Asks the code that will bind the memory how much it needs.
Unit DescribeUnit(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options,
                  int index) {
  TensorTable table(spec);
  const Section section(spec, {index, 1}, table);
  const int64_t elements = table.size() - table.shared_embeddings().value_or(Parameter{}).size();
  const bool is_head = index == spec.depth.total();
  Unit unit = {.state_bytes = StateBytes(spec, options, elements),
               .overhead_bytes = options.on_gpu ? 0 : kBytesPerTensor * std::ssize(table.tensors()),
               .tied = table.shared_embeddings().has_value()};
  if (is_head) {
    unit.overhead_bytes += ScratchBytes(spec, {options.training, options.logit_rows}) -
                           ScratchBytes(spec, {options.training, 0});
    AddTimes(costs.head(), unit);
  } else {
    AddTimes(index < spec.depth.encoder ? costs.encoder_layer() : costs.decoder_layer(), unit);
    if (UsesEmbeddings(spec, {index, 1})) AddTimes(costs.embedding(), unit);
  }
  if (!options.training) {
    // The head's losses take about a third of its B, and evaluation runs them in F.
    return {
        .forward_seconds = unit.forward_seconds + (is_head ? unit.input_gradient_seconds / 3 : 0),
        .state_bytes = unit.state_bytes,
        .overhead_bytes = unit.overhead_bytes,
        .tied = unit.tied};
  }
  unit.optimizer_seconds = OptimizerSeconds(costs, options, elements);
  unit.parameter_bytes = elements * kFloatBytes;
  unit.activation_bytes = section.KeptBytes(Mode::kTrain);
  unit.recompute_activation_bytes = section.KeptBytes(Mode::kRecompute);
  unit.gradient_bytes = section.GradientBytes();
  return unit;
}

void DescribeSharedEmbeddings(const ModelSpec& spec, const proto::Costs& costs,
                              const ChainOptions& options, Chain& chain) {
  const int64_t elements = int64_t{spec.vocabulary} * spec.hidden;
  chain.tied_gradient_bytes = options.training ? elements * kFloatBytes : 0;
  chain.tied_state_bytes = StateBytes(spec, options, elements) - chain.tied_gradient_bytes;
  if (!options.training) return;
  // Each further use's gradient is added in and cleared.
  const int64_t further = std::ranges::count(chain.units, true, &Unit::tied) - 1;
  chain.tied_optimizer_seconds =
      OptimizerSeconds(costs, options, elements) +
      2 * static_cast<double>(further * chain.tied_gradient_bytes) * costs.copy_seconds_per_byte();
}

}  // namespace

Chain ModelChain(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options) {
  Chain chain;
  for (int index = 0; index < spec.units(); ++index) {
    chain.units.push_back(RepeatsTheUnitBefore(spec, index)
                              ? chain.units.back()
                              : DescribeUnit(spec, costs, options, index));
    chain.units.back().boundary_bytes = FlowBytesInto(spec, index + 1);
  }
  chain.boundary_seconds_per_byte = costs.copy_seconds_per_byte();
  chain.rank_overhead_seconds =
      costs.packing_seconds_per_token() * spec.capacity * options.microbatches;
  chain.slot_overhead_bytes = Stages::SlotOverheadBytes(spec);
  chain.rank_overhead_bytes = ScratchBytes(spec, {options.training, 0}) +
                              chain.slot_overhead_bytes + options.workspace_bytes;
  if (!options.on_gpu) {
    // Two steps' micro-batches are held at a time.
    chain.rank_overhead_bytes +=
        kProgramBytes +
        2 * CeilDiv(options.microbatches, options.replicas) * Batch::Bytes(spec.capacity);
  }
  if (spec.share_embeddings) DescribeSharedEmbeddings(spec, costs, options, chain);
  return chain;
}

}  // namespace deeppipe
