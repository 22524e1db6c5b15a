#include "model/head.h"

#include <algorithm>

#include "model/pass/decoding.h"
#include "model/pass/observer.h"

namespace deeppipe {

Head::Head(const ModelSpec& spec, Range slices, TensorTable& table)
    : spec_(spec),
      slices_(slices),
      norm_(slices.first == 0 ? LayerNorm::Final(spec, spec.last_stack(), table) : LayerNorm()) {
  for (int slice = slices.first; slice < slices.end(); ++slice) {
    weights_.push_back(table.AddOutputRows(spec.Slice(slice)));
  }
}

// Every slice but the last is as large as the first.
Head::Exponentials Head::BindSlice(Arena& arena) const {
  return {arena.Take(spec_.precision, spec_.capacity, spec_.WidestSlice()),
          arena.Take(DType::kF32, spec_.capacity, 1)};
}

int64_t Head::SliceBytes() const {
  Arena counter;
  BindSlice(counter);
  return counter.used();
}

Head::Kept Head::Bind(Binder& memory, Mode mode) const {
  Kept kept = {memory.Operand(Lifetime::kFromForward, spec_.hidden), norm_.Bind(memory)};
  if (slices_.first > 0 && mode != Mode::kEvaluate) {
    kept.sums = memory.Floats(Lifetime::kFromForward, kLogitSumsWidth);
  }
  if (KeepsExponentials(mode)) {
    kept.by_slices = memory.Bytes(Lifetime::kFromForward, slices_.count * SliceBytes());
  }
  return kept;
}

int64_t Head::KeptBytes(Mode mode) const {
  Binder counter(spec_, spec_.last_stack());
  if (mode != Mode::kEvaluate) Bind(counter, mode);
  return counter.used().from_forward;
}

Head::Exponentials Head::ExponentialsOf(const Block& block, int slice) const {
  const int own = slice - slices_.first;
  if (KeepsExponentials(block.pass.mode)) {
    Arena arena(block.kept.by_slices.subspan(own * SliceBytes()));
    const Exponentials whole = BindSlice(arena);
    return {block.Of(whole.values), block.Of(whole.shifts)};
  }
  const Scratch& scratch = block.pass.scratch;
  const int first = ends() ? own * scratch.logits.rows : 0;
  return {Tensor::Dense(scratch.exponentials.Rows(first, 1).data, spec_.precision, block.rows.count,
                        weights_[own].rows),
          scratch.shifts.Rows(first, block.rows.count)};
}

void Head::ForEachBlock(const Pass& pass, const Kept& kept, const Tensor& sums,
                        FunctionRef<void(const Block&)> work) const {
  const int most = pass.scratch.logits.rows;
  for (int first = 0; first < kept.input.rows; first += most) {
    const int rows = std::min(most, kept.input.rows - first);
    work({pass, kept, {first, rows}, sums.Rows(first, rows)});
  }
}

Tensor Head::Logits(const Block& block, int slice, const Tensor& room) const {
  const Parameter& weight = weights_[slice - slices_.first];
  const Tensor logits = Tensor::Dense(room.data, DType::kF32, block.rows.count, weight.rows);
  block.pass.backend.Linear({.x = block.Of(block.kept.input),
                             .weight = block.pass.parameters.Operand(weight),
                             .y = logits});
  block.pass.poll();
  return logits.Cols(0, spec_.Slice(slice).count);
}

void Head::Exponentiate(const Block& block, int slice, const Tensor& sums) const {
  const Pass& pass = block.pass;
  const Exponentials out =
      pass.mode == Mode::kEvaluate ? Exponentials{} : ExponentialsOf(block, slice);
  const bool in_place = out.values && out.values.dtype == DType::kF32;
  pass.backend.Exponentiate(
      {.targets = pass.batch.targets + block.rows.first,
       .first_token = spec_.Slice(slice).first,
       .logits = Logits(block, slice, in_place ? out.values : pass.scratch.logits),
       .sums = sums,
       .exponentials = out.values.Cols(0, spec_.Slice(slice).count),
       .shifts = out.shifts});
}

CrossEntropyArgs Head::LossArgs(const Block& block) const {
  return {.batch = block.pass.batch.header,
          .targets = block.pass.batch.targets + block.rows.first,
          .smoothing = spec_.label_smoothing,
          .vocabulary = spec_.vocabulary,
          .sums = block.sums,
          .losses = block.Of(block.pass.scratch.losses)};
}

void Head::AddInputGradient(const Block& block, int slice) const {
  const Pass& pass = block.pass;
  const Parameter& weight = weights_[slice - slices_.first];
  const auto [d_logits, shifts] = ExponentialsOf(block, slice);
  const bool is_last = slice + 1 == spec_.slices();
  CrossEntropyArgs args = LossArgs(block);
  if (!is_last) args.losses = {};
  args.d_logits = d_logits;
  args.shifts = shifts;
  args.first_token = spec_.Slice(slice).first;
  pass.backend.CrossEntropy(args);
  pass.backend.LinearBackwardInput({.dy = d_logits,
                                    .weight = pass.parameters.Operand(weight),
                                    .dx = block.Of(pass.StreamGradient(spec_.last_stack())),
                                    .accumulate = !is_last});
}

void Head::AddWeightGradient(const Block& block, int slice) const {
  const Pass& pass = block.pass;
  pass.backend.LinearBackwardWeight(
      {.x = block.Of(block.kept.input),
       .dy = ExponentialsOf(block, slice).values,
       .d_weight = pass.parameters.Gradient(weights_[slice - slices_.first])});
  pass.poll();
}

void Head::ChooseTokens(const Block& block, int slice) const {
  const Decoding& decoding = *block.pass.decoding;
  const SliceChoices& choices = decoding.choices[slice];
  const Range tokens = spec_.Slice(slice);
  const Tensor logits = Logits(block, slice, block.pass.scratch.logits);
  if (choices.host_logits) {
    const Tensor rows = block.Of(choices.host_logits);
    block.pass.backend.Download(rows.data, logits.data, rows.bytes());
    return;
  }
  block.pass.backend.TopTokens(
      {.logits = logits,
       .first_token = tokens.Contains(decoding.eos) ? decoding.eos - tokens.first : 0,
       .tokens = block.Of(choices.tokens),
       .log_probs = block.Of(choices.log_probs),
       .log_sum = block.Of(choices.log_sum)});
}

void Head::Forward(const Pass& pass, const PartSlots& slots) const {
  Binder memory(spec_, spec_.last_stack(), pass.batch, {pass.KeptOrScratch(slots)});
  const Kept kept = Bind(memory, pass.mode);
  const Tensor stream = pass.Stream(spec_.last_stack());
  if (slices_.first == 0) {
    const Tensor passed_on = pass.observer != nullptr || !ends() ? stream : Tensor{};
    norm_.Forward(pass, kept.norm, {.residual = stream, .out = passed_on, .operand = kept.input});
    if (pass.observer != nullptr) pass.observer->AtHead(stream);
  } else {
    pass.backend.Convert(kept.input, stream);
  }
  if (pass.observer != nullptr) return;
  const Tensor& sums = pass.scratch.flow.logit_sums;
  if (ends() && pass.mode != Mode::kEvaluate) {
    if (kept.sums) pass.backend.Copy(kept.sums.data, sums.data, kept.sums.bytes());
    return;
  }
  ForEachBlock(pass, kept, sums, [&](const Block& block) {
    for (int slice = slices_.first; slice < slices_.end(); ++slice) {
      pass.decoding != nullptr ? ChooseTokens(block, slice)
                               : Exponentiate(block, slice, block.sums);
    }
    if (ends() && pass.decoding == nullptr) pass.backend.CrossEntropy(LossArgs(block));
  });
}

void Head::BackwardInput(const Pass& pass, const PartSlots& slots) const {
  GoBack(pass, slots, /*with_weights=*/!KeepsExponentials(pass.mode));
}

void Head::BackwardWeight(const Pass& pass, const PartSlots& slots) const {
  if (!KeepsExponentials(pass.mode)) return;
  Binder memory(spec_, spec_.last_stack(), pass.batch, {slots.kept});
  ForEachBlock(pass, Bind(memory, pass.mode), {}, [&](const Block& block) {
    for (int slice = slices_.first; slice < slices_.end(); ++slice) AddWeightGradient(block, slice);
  });
}

void Head::Backward(const Pass& pass, const PartSlots& slots) const {
  GoBack(pass, slots, /*with_weights=*/true);
}

void Head::GoBack(const Pass& pass, const PartSlots& slots, bool with_weights) const {
  Binder memory(spec_, spec_.last_stack(), pass.batch, {slots.kept});
  const Kept kept = Bind(memory, pass.mode);
  const Tensor& sums = pass.scratch.d_flow.logit_sums;
  if (ends() && kept.sums) pass.backend.Copy(sums.data, kept.sums.data, kept.sums.bytes());
  ForEachBlock(pass, kept, sums, [&](const Block& block) {
    for (int slice = slices_.first; slice < slices_.end() && ends(); ++slice) {
      Exponentiate(block, slice, block.sums);
    }
    for (int slice = slices_.end() - 1; slice >= slices_.first; --slice) {
      if (!ends() && !KeepsExponentials(pass.mode)) Exponentiate(block, slice, {});
      AddInputGradient(block, slice);
      if (with_weights) AddWeightGradient(block, slice);
    }
  });
  const Tensor d_stream = pass.StreamGradient(spec_.last_stack());
  if (norm_) norm_.Backward(pass, kept.norm, {.d_out = d_stream, .d_residual = d_stream});
}

}  // namespace deeppipe
