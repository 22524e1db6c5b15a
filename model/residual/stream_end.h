// The part that narrows a wide stream after its stack's last layer.
#pragma once

#include <memory>

#include "model/pass/binder.h"
#include "model/pass/part.h"

namespace deeppipe {

// In evaluation it keeps nothing beyond what one layer would, and within a pass it needs no more
// than one sublayer does, since the scratch is sized by those.
class StreamEnd : public Part {
 public:
  StreamEnd(const ModelSpec& spec, Stack stack) : spec_(spec), stack_(stack) {}

  int64_t KeptBytes(Mode mode) const override {
    Binder counter(spec_, stack_);
    if (mode != Mode::kEvaluate) Reserve(counter);
    return counter.used().from_forward;
  }

  void Forward(const Pass& pass, const PartSlots& slots) const override {
    Binder memory = Bind(pass, slots);
    Narrow(pass, memory);
  }

  void BackwardInput(const Pass& pass, const PartSlots& slots) const override {
    const int planes = spec_.scheme(stack_).WidthBefore(spec_.depth.of(stack_)).planes;
    pass.backend.Fill(pass.scratch.d_flow.wide.data(), 0, spec_.PlaneBytes(planes));
    Binder memory = Bind(pass, slots);
    NarrowBackward(pass, memory);
  }

 private:
  virtual void Reserve(Binder& memory) const = 0;
  virtual void Narrow(const Pass& pass, Binder& memory) const = 0;
  // It adds into the wide stream's gradient.
  virtual void NarrowBackward(const Pass& pass, Binder& memory) const = 0;

  Binder Bind(const Pass& pass, const PartSlots& slots) const {
    return {spec_,
            stack_,
            pass.batch,
            {.from_forward = pass.KeptOrScratch(slots), .within_pass = pass.scratch.within_pass}};
  }

  const ModelSpec& spec_;
  Stack stack_;
};

template <typename Kind, typename... Rest>
std::unique_ptr<Part> MakePart(const ModelSpec& spec, Stack stack, Rest... rest) {
  return std::make_unique<Kind>(spec, stack, rest...);
}

}  // namespace deeppipe
