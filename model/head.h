// Some slices of the vocabulary head, which projects the last stack's output to the vocabulary and
// computes the loss.
#pragma once

#include <vector>

#include "model/modules/layer_norm.h"
#include "model/pass/part.h"

namespace deeppipe {

// Going forward, slices pass on the head's input and each row's LogitSums so far. Going back, they
// pass on the finished sums, and the input's gradient as one running sum.
//
// The part that has the last slice learns the finished sums by itself. In training it therefore
// waits until B, and then does everything a block of rows at a time. Any other part keeps its
// exponentials from F, or with recomputation computes them again. B turns kept exponentials into
// the logits' gradient, so only such a part can leave its weights' gradient to W. The losses are
// left in the scratch. Decoding gets each slice's likeliest tokens instead.
class Head : public Part {
 public:
  Head(const ModelSpec& spec, Range slices, TensorTable& table);

  int64_t KeptBytes(Mode mode) const override;
  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;
  void BackwardWeight(const Pass& pass, const PartSlots& slots) const override;
  void Backward(const Pass& pass, const PartSlots& slots) const override;

 private:
  struct Exponentials {
    Tensor values;  // Operand, with the slice's padding.
    Tensor shifts;
  };
  struct Kept {
    Tensor input;  // Operand.
    LayerNormKept norm;
    Tensor sums;                     // As they arrived, if this is not the first slice.
    std::span<std::byte> by_slices;  // The exponentials, if they are kept.
  };
  // Some rows of the micro-batch.
  struct Block {
    const Pass& pass;
    const Kept& kept;
    Range rows;
    Tensor sums;

    Tensor Of(const Tensor& tensor) const { return tensor.Rows(rows.first, rows.count); }
  };

  bool ends() const { return slices_.end() == spec_.slices(); }
  bool KeepsExponentials(Mode mode) const { return mode == Mode::kTrain && !ends(); }
  Exponentials BindSlice(Arena& arena) const;
  int64_t SliceBytes() const;
  Kept Bind(Binder& memory, Mode mode) const;
  Exponentials ExponentialsOf(const Block& block, int slice) const;
  void ForEachBlock(const Pass& pass, const Kept& kept, const Tensor& sums,
                    FunctionRef<void(const Block&)> work) const;

  // The result leaves out the slice's padding, which is in its stride.
  Tensor Logits(const Block& block, int slice, const Tensor& room) const;
  void Exponentiate(const Block& block, int slice, const Tensor& sums) const;
  CrossEntropyArgs LossArgs(const Block& block) const;
  void AddInputGradient(const Block& block, int slice) const;
  void AddWeightGradient(const Block& block, int slice) const;
  void GoBack(const Pass& pass, const PartSlots& slots, bool with_weights) const;
  void ChooseTokens(const Block& block, int slice) const;

  const ModelSpec& spec_;
  Range slices_;
  LayerNorm norm_;
  std::vector<Parameter> weights_;  // By slice, from this part's first.
};

}  // namespace deeppipe
