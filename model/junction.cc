#include "model/junction.h"

namespace deeppipe {

Junction::Junction(const ModelSpec& spec, TensorTable& table)
    : spec_(spec), norm_(LayerNorm::Final(spec, Stack::kEncoder, table)) {}

int64_t Junction::KeptBytes(Mode mode) const {
  Binder counter(spec_, Stack::kEncoder);
  if (mode != Mode::kEvaluate) norm_.Bind(counter);
  return counter.used().from_forward;
}

void Junction::Forward(const Pass& pass, const PartSlots& slots) const {
  Binder memory(spec_, Stack::kEncoder, pass.batch, {pass.KeptOrScratch(slots)});
  norm_.Forward(pass, norm_.Bind(memory),
                {.residual = pass.Stream(Stack::kEncoder), .operand = pass.memory});
  pass.backend.Copy(pass.scratch.flow.memory.data, pass.memory.data, pass.memory.bytes());
}

void Junction::BackwardInput(const Pass& pass, const PartSlots& slots) const {
  Binder memory(spec_, Stack::kEncoder, pass.batch, {slots.kept});
  norm_.Backward(pass, norm_.Bind(memory),
                 {.d_out = pass.RowsOf(pass.scratch.d_flow.memory, Stack::kEncoder),
                  .d_residual = pass.StreamGradient(Stack::kEncoder)});
}

}  // namespace deeppipe
