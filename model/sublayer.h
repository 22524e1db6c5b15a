// A sublayer is a branch, such as attention, inside a residual scheme, such as DeepNorm.
#pragma once

#include <memory>
#include <vector>

#include "model/branch/branch.h"
#include "model/residual/residual.h"

namespace deeppipe {

class Sublayer {
 public:
  // Appends the sublayers of one layer, in order, and adds their tensors to the table.
  static void AddLayer(const ModelSpec& spec, LayerId layer, TensorTable& table,
                       std::vector<Sublayer>& sublayers);

  const Branch& branch() const { return *branch_; }
  const ByLifetime<int64_t>& bytes() const { return bytes_; }
  // Where its parameters end in the flat buffers.
  int64_t parameters_end() const { return parameters_end_; }

  const Residual& residual() const { return *residual_; }

  // Where Forward expects the stream as an operand. It is empty if the residual scheme has no use
  // for that. The sublayer before writes it in passing, as its `next_input`.
  Tensor StreamInput(const Pass& pass, std::span<std::byte> kept) const;

  // Both take the sublayer's own memory, but for `within_pass`, which they find in the scratch.
  using Memory = ByLifetime<std::span<std::byte>>;
  void Forward(const Pass& pass, const Memory& memory, const Tensor& next_input,
               Unfinished& unfinished) const;
  void Backward(const Pass& pass, Halves::Wanted wanted, const Memory& memory,
                Unfinished& unfinished) const;

 private:
  // The tensors at the branch's two ends, and the memory that is left for its two owners.
  struct Views {
    Tensor input;           // As F reads it.
    Tensor backward_input;  // As W reads it.
    Tensor d_output;
    std::span<std::byte> mask;  // Of the dropout after the branch.
    Binder residual;
    Binder branch;
  };

  Sublayer(const SublayerPlace& place, std::unique_ptr<Branch> branch, uint32_t dropout_site);
  Views Bind(Binder memory) const;
  Views Bind(const Pass& pass, Memory memory) const;
  Dropout DropoutOf(const Pass& pass, const Views& views) const;

  const ModelSpec& spec_;
  LayerId layer_;
  uint32_t dropout_site_;
  std::unique_ptr<Branch> branch_;
  std::unique_ptr<Residual> residual_;
  int64_t parameters_end_;
  ByLifetime<int64_t> bytes_;
};

}  // namespace deeppipe
