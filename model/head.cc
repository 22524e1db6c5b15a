#include "model/head.h"

#include <algorithm>

#include "model/decoding.h"
#include "model/observer.h"

namespace deeppipe {

Head::Head(const ModelSpec& spec, TensorTable& table)
    : spec_(spec),
      norm_(LayerNorm::Final(spec, spec.last_stack(), table)),
      embeddings_(table.AddEmbeddings(EmbeddingUse::kOutput)) {}

Head::Kept Head::Bind(Binder& memory) const {
  return {memory.Operand(Lifetime::kFromForward, spec_.hidden), norm_.Bind(memory)};
}

int64_t Head::KeptBytes(Mode mode) const {
  Binder counter(spec_, spec_.last_stack());
  if (mode != Mode::kEvaluate) Bind(counter);
  return counter.used().from_forward;
}

void Head::ComputeLosses(const Pass& pass, const Tensor& input, const Tensor& d_input) const {
  const Tensor weight = pass.parameters.Operand(embeddings_);
  const int block = pass.scratch.logits.rows;
  for (int first = 0; first < input.rows; first += block) {
    const int rows = std::min(block, input.rows - first);
    const Tensor x = input.Rows(first, rows);
    const Tensor logits = pass.scratch.logits.Rows(0, rows);
    const Tensor d_logits = d_input ? pass.scratch.d_logits.Rows(0, rows) : Tensor{};
    pass.backend.Linear({.x = x, .weight = weight, .y = logits});
    pass.backend.CrossEntropy({.batch = pass.batch.header,
                               .targets = pass.batch.targets + first,
                               .smoothing = spec_.label_smoothing,
                               .logits = logits,
                               .losses = pass.scratch.losses.Rows(first, rows),
                               .d_logits = d_logits});
    pass.poll();
    if (!d_input) continue;
    pass.backend.LinearBackwardInput(
        {.dy = d_logits, .weight = weight, .dx = d_input.Rows(first, rows)});
    pass.backend.LinearBackwardWeight(
        {.x = x, .dy = d_logits, .d_weight = pass.parameters.Gradient(embeddings_)});
  }
}

void Head::ChooseTokens(const Pass& pass, const Tensor& input) const {
  const TopTokensArgs& top = pass.decoding->top;
  const int block = pass.scratch.logits.rows;
  for (int first = 0; first < input.rows; first += block) {
    const int rows = std::min(block, input.rows - first);
    const Tensor logits = pass.scratch.logits.Rows(0, rows);
    pass.backend.Linear({.x = input.Rows(first, rows),
                         .weight = pass.parameters.Operand(embeddings_),
                         .y = logits});
    pass.backend.TopTokens({.logits = logits,
                            .first_token = top.first_token,
                            .tokens = top.tokens.Rows(first, rows),
                            .log_probs = top.log_probs.Rows(first, rows)});
  }
}

void Head::Forward(const Pass& pass, const PartSlots& slots) const {
  Binder memory(spec_, spec_.last_stack(), pass.batch, {pass.KeptOrScratch(slots)});
  const Kept kept = Bind(memory);
  const Tensor stream = pass.Stream(spec_.last_stack());
  const Tensor shown = pass.observer != nullptr ? stream : Tensor{};
  norm_.Forward(pass, kept.norm, {.residual = stream, .out = shown, .operand = kept.input});
  if (pass.observer != nullptr) {
    pass.observer->AtHead(shown);
  } else if (pass.decoding != nullptr) {
    ChooseTokens(pass, kept.input);
  } else if (pass.mode == Mode::kEvaluate) {
    ComputeLosses(pass, kept.input, {});
  }
}

void Head::BackwardInput(const Pass& pass, const PartSlots& slots) const {
  Binder memory(spec_, spec_.last_stack(), pass.batch, {slots.kept});
  const Kept kept = Bind(memory);
  const Tensor d_stream = pass.StreamGradient(spec_.last_stack());
  ComputeLosses(pass, kept.input, d_stream);
  if (norm_) norm_.Backward(pass, kept.norm, {.d_out = d_stream, .d_residual = d_stream});
}

}  // namespace deeppipe
