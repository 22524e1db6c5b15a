// The one list of a model's tensors. For each it gives the name, the shape, the role, the initial
// values, the learning rate, the names under which it is exported, and its place in flat buffers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/spec/spec.h"
#include "runtime/function_ref.h"
#include "runtime/operations.h"

namespace deeppipe {

// A gate is any tensor of a residual scheme's own that is not a norm's.
enum class Role : uint8_t { kEmbeddings, kMatrix, kGain, kBias, kGate };

// How a layer's tensor acts on the residual stream. This decides its initial scale and its rate.
enum class Reach : uint8_t {
  kIndirect,  // It adds nothing itself, as with queries and keys. The depth does not change it.
  kBranch,    // It scales or shifts values on their way through a branch.
  kStream,    // It scales or shifts the stream, or the whole output of a branch.
};

// The share of the learning rate at which such a tensor of that stack's layers trains.
double RateScale(const ModelSpec& spec, Stack stack, Reach reach);

// What a part of the model says about one of its tensors. The table works out the rest.
struct TensorDeclaration {
  std::string name;            // Within its layer, if it has one.
  std::vector<int64_t> shape;  // A matrix is [out, in].
  Role role = Role::kMatrix;
  Reach reach = Reach::kIndirect;
  bool ends_branch = false;   // Whether it is the matrix whose output joins the stream.
  bool makes_logits = false;  // Whether it is the head's table, or of the norm just before that.
  bool exact = false;         // Whether it is a vector that is read in fp32 under any precision.
  // A gain's or a gate's initial values, which are repeated to fill it, and a gate's deviation.
  std::vector<float> start;
  float deviation = 0;
  bool grows_from_zero = false;  // Whether it is 0 in a layer that is added to a trained model.
};

struct TensorInfo {
  std::string name;  // As checkpoints store it.
  std::vector<int64_t> shape;
  Role role = Role::kMatrix;
  std::optional<LayerId> layer;
  // Its elements start as independent normal draws.
  std::vector<float> means;  // They are repeated to fill it. With none, every mean is 0.
  float deviation = 0;
  float lr_scale = 1;  // Multiplies the learning rate.
  int64_t first = 0;   // Its first element in the flat buffers.
  // A table may hold only some rows of the head's weights. The shape is then theirs, and this many
  // of the whole tensor's elements come before them.
  int64_t offset = 0;
  bool makes_logits = false;
  bool grows_from_zero = false;
  bool exact = false;      // In bf16, it takes the room of twice its elements.
  bool muon = false;       // Whether Muon updates it. It then has no second moments.
  int64_t second_gap = 0;  // As Segment has it.

  int64_t size() const { return shape[0] * (shape.size() > 1 ? shape[1] : 1); }
  // The name of the same tensor in another layer. This one must have a layer.
  std::string NameIn(LayerId other) const {
    return other.Prefix() + name.substr(layer->Prefix().size());
  }
};

// A name that torchscale has for a tensor. Shared embeddings have one for each of their uses.
struct ExportedName {
  std::string name;
  int tensor = 0;  // Its place in the table.
};

// A matrix in the flat buffers. It may be several tensors end to end.
struct Parameter {
  int64_t first = 0;
  int rows = 0;  // 0 for a parameter that the model lacks.
  int cols = 0;
  // Set if this is a stack's look-up in the shared embeddings, counted in model order. A look-up
  // has no place in the flat buffers, and it writes a gradient of its own.
  std::optional<int> lookup;

  int64_t size() const { return int64_t{rows} * cols; }
};

class TensorTable {
 public:
  explicit TensorTable(const ModelSpec& spec) : spec_(spec) {}

  // Places the tensors end to end, as one matrix, or as one row if they are vectors.
  Parameter Add(std::optional<LayerId> layer, const std::vector<TensorDeclaration>& tensors);
  // A matrix whose rows are padded as a slice of the head's are.
  Parameter AddPadded(std::optional<LayerId> layer, const TensorDeclaration& matrix);
  Parameter AddInputEmbeddings(Stack stack);
  // Some rows of the head's weights, which are the shared embeddings if the model has those. Rows
  // that follow on from the last ones added join them as one tensor. The result includes the
  // slice's padding, which belongs to no tensor and no segment.
  Parameter AddOutputRows(Range tokens);

  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  // In model order. The table must be that of the whole model.
  std::vector<ExportedName> ExportedNames() const;
  // Every parameter is cut in the same places, whatever else the table holds.
  const std::vector<Segment>& segments() const { return segments_; }
  // The tensor that a segment starts in. All of a segment has that tensor's layer, role and rate.
  const TensorInfo& TensorOf(const Segment& segment) const;

  // Whether a replica's shard may begin with the segment. No matrix of a layer has two owners.
  bool MayStartShard(const Segment& segment) const;
  // The elements before this one that have no second moments. It must not be inside such a matrix.
  int64_t SecondGapAt(int64_t element) const;
  // The look-ups in the shared embeddings that were added.
  const std::vector<int>& lookups() const { return lookups_; }
  // The whole of the head's weights, without a place in the flat buffers.
  TensorInfo WholeOutput() const;
  // Where `count` elements of those weights lie, from `offset` on, if this table holds them.
  std::optional<int64_t> FindOutput(int64_t offset, int64_t count) const;

  // The elements of a flat buffer, with the gaps that align each parameter.
  int64_t size() const { return size_; }
  // The elements without those gaps.
  int64_t parameter_count() const { return parameter_count_; }
  // Those of them that Muon updates.
  int64_t muon_count() const { return muon_count_; }
  int most_matrix_rows() const { return most_matrix_rows_; }

 private:
  struct SharedUse {
    std::string name;
    size_t tensors_before;
  };

  TensorInfo Describe(std::optional<LayerId> layer, const TensorDeclaration& declared) const;
  Parameter Pad(Parameter matrix);
  void AddSegments(int64_t first, const TensorInfo& tensor);

  ModelSpec spec_;
  std::vector<TensorInfo> tensors_;
  std::vector<Segment> segments_;
  std::vector<int> lookups_;
  std::vector<SharedUse> shared_uses_;
  int64_t size_ = 0;
  int64_t parameter_count_ = 0;
  int64_t muon_count_ = 0;
  int most_matrix_rows_ = 0;
};

// Writes the values of a tensor, from its `offset` on.
using TensorSource = FunctionRef<void(const TensorInfo&, std::span<float>)>;

// Writes a tensor's initial values, which depend on the seed, its name and nothing else.
void InitialValues(const TensorInfo& tensor, uint64_t seed, std::span<float> values);

}  // namespace deeppipe
