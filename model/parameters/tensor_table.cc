#include "model/parameters/tensor_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "model/parameters/start.h"
#include "runtime/arena.h"
#include "runtime/random.h"

namespace deeppipe {
namespace {

constexpr const char* kSharedEmbeddingsName = "embed_tokens.weight";
// A stack of up to this many layers learns at the full rate.
constexpr double kShallowLayers = 6;
// In elements. The bf16 copy has the same offsets, and must be aligned too.
constexpr int64_t kParameterAlignment = kAlignment / SizeOf(DType::kBf16);

std::string InputName(Stack stack) { return std::string(NameOf(stack)) + ".embed_tokens.weight"; }

std::string OutputName(const ModelSpec& spec) {
  return std::string(NameOf(spec.last_stack())) + ".output_projection.weight";
}

TensorDeclaration OutputRows(const ModelSpec& spec, int rows) {
  return {.name = spec.share_embeddings ? kSharedEmbeddingsName : OutputName(spec),
          .shape = {rows, spec.hidden},
          .role = Role::kEmbeddings,
          .makes_logits = true};
}

double MatrixGain(const ModelSpec& spec, LayerId layer, const TensorDeclaration& matrix) {
  const ResidualScheme& scheme = spec.scheme(layer.stack);
  const double gain =
      scheme.shrinks_low_layers ? 1.0 / (spec.depth.of(layer.stack) - layer.index) : 1;
  if (matrix.reach == Reach::kIndirect) return gain;
  return gain * scheme.beta * (matrix.ends_branch ? scheme.output_gain : 1);
}

}  // namespace

double RateScale(const ModelSpec& spec, Stack stack, Reach reach) {
  if (!spec.depth_scaled_lr || reach == Reach::kIndirect) return 1;
  const RatePowers powers = spec.scheme(stack).rate_powers;
  return std::pow(std::min(1.0, kShallowLayers / spec.depth.of(stack)),
                  reach == Reach::kStream ? powers.stream : powers.branch);
}

TensorInfo TensorTable::Describe(std::optional<LayerId> layer,
                                 const TensorDeclaration& declared) const {
  TensorInfo tensor = {
      .name = layer ? layer->Prefix() + declared.name : declared.name,
      .shape = declared.shape,
      .role = declared.role,
      .layer = layer,
      .first = size_,
      .makes_logits = declared.makes_logits,
      .grows_from_zero = declared.grows_from_zero ||
                         (declared.ends_branch && spec_.scheme(layer->stack).grows_from_zero),
      .exact = declared.exact,
      .muon = spec_.muon && declared.role == Role::kMatrix,
      .second_gap = muon_count_};
  if (layer) tensor.lr_scale = static_cast<float>(RateScale(spec_, layer->stack, declared.reach));
  const HeadStart start = HeadStartOf(spec_);
  switch (declared.role) {
    case Role::kEmbeddings:
      tensor.deviation =
          static_cast<float>(declared.makes_logits ? start.head_deviation : start.input_deviation);
      break;
    case Role::kMatrix: {
      const double xavier =
          std::sqrt(2.0 / static_cast<double>(declared.shape[0] + declared.shape[1]));
      const double gain = layer ? MatrixGain(spec_, *layer, declared) : 1;
      tensor.deviation = static_cast<float>(gain * xavier);
      break;
    }
    case Role::kGain:
      tensor.means = declared.start;
      if (tensor.means.empty())
        tensor.means = {declared.makes_logits ? static_cast<float>(start.gain) : 1};
      if (declared.makes_logits && start.alternates) tensor.means.push_back(-tensor.means.front());
      break;
    case Role::kGate:
      tensor.means = declared.start;
      tensor.deviation = declared.deviation;
      break;
    case Role::kBias:
      break;
  }
  return tensor;
}

void TensorTable::AddSegments(int64_t first, const TensorInfo& tensor) {
  const bool decays = spec_.decay_vectors || tensor.shape.size() > 1;
  for (; first < size_; first += kMaxSegmentSize) {
    const auto size = static_cast<int32_t>(std::min<int64_t>(kMaxSegmentSize, size_ - first));
    segments_.push_back({first, size, tensor.lr_scale, decays, tensor.exact, tensor.second_gap});
  }
}

Parameter TensorTable::Add(std::optional<LayerId> layer,
                           const std::vector<TensorDeclaration>& tensors) {
  const int64_t first = size_;
  // Neighbours with one role and one rate share their segments.
  int64_t run_first = first;
  for (const TensorDeclaration& declared : tensors) {
    TensorInfo tensor = Describe(layer, declared);
    if (size_ > first &&
        (tensors_.back().role != tensor.role || tensors_.back().lr_scale != tensor.lr_scale)) {
      AddSegments(std::exchange(run_first, size_), tensors_.back());
    }
    size_ += tensor.size();
    if (tensor.muon) muon_count_ += tensor.size();
    tensors_.push_back(std::move(tensor));
  }
  AddSegments(run_first, tensors_.back());

  const std::vector<int64_t>& shape = tensors.front().shape;
  const int64_t elements = size_ - first;
  const int64_t cols = shape.size() > 1 ? shape[1] : elements;
  const Parameter parameter = {first, static_cast<int>(elements / cols), static_cast<int>(cols)};
  if (tensors.front().role == Role::kMatrix) {
    most_matrix_rows_ = std::max(most_matrix_rows_, parameter.rows);
  }
  parameter_count_ += elements;
  if (tensors.front().exact) size_ = first + elements * kFloatBytes / SizeOf(spec_.precision);
  size_ = RoundUp(size_, kParameterAlignment);
  return parameter;
}

Parameter TensorTable::AddInputEmbeddings(Stack stack) {
  if (!spec_.share_embeddings) {
    return Add(std::nullopt,
               {{InputName(stack), {spec_.vocabulary, spec_.hidden}, Role::kEmbeddings}});
  }
  shared_uses_.push_back({InputName(stack), tensors_.size()});
  lookups_.push_back(stack == spec_.first_stack() ? 0 : 1);
  return {.rows = spec_.vocabulary, .cols = spec_.hidden, .lookup = lookups_.back()};
}

Parameter TensorTable::AddOutputRows(Range tokens) {
  if (spec_.share_embeddings && tokens.first == 0) {
    shared_uses_.push_back({OutputName(spec_), tensors_.size()});
  }
  const int64_t offset = int64_t{tokens.first} * spec_.hidden;
  const bool follows_on = offset > 0 && FindOutput(offset - 1, 1) == size_ - 1;
  const Parameter rows = Add(std::nullopt, {OutputRows(spec_, tokens.count)});
  tensors_.back().offset = offset;
  if (follows_on) {
    tensors_.pop_back();
    tensors_.back().shape[0] += tokens.count;
  }
  return Pad(rows);
}

Parameter TensorTable::AddPadded(std::optional<LayerId> layer, const TensorDeclaration& matrix) {
  const Parameter padded = Pad(Add(layer, {matrix}));
  most_matrix_rows_ = std::max(most_matrix_rows_, padded.rows);
  return padded;
}

Parameter TensorTable::Pad(Parameter matrix) {
  matrix.rows = ModelSpec::PaddedTokens({0, matrix.rows});
  size_ = RoundUp(matrix.first + matrix.size(), kParameterAlignment);
  return matrix;
}

TensorInfo TensorTable::WholeOutput() const {
  return Describe(std::nullopt, OutputRows(spec_, spec_.vocabulary));
}

// The head's weights are the last of a table's tensors.
std::optional<int64_t> TensorTable::FindOutput(int64_t offset, int64_t count) const {
  const std::string name = OutputRows(spec_, 0).name;
  for (auto rows = tensors_.rbegin(); rows != tensors_.rend() && rows->name == name; ++rows) {
    if (rows->offset <= offset && offset + count <= rows->offset + rows->size()) {
      return rows->first + offset - rows->offset;
    }
  }
  return std::nullopt;
}

std::vector<ExportedName> TensorTable::ExportedNames() const {
  std::vector<ExportedName> names;
  const int output = static_cast<int>(tensors_.size()) - 1;
  auto shared = shared_uses_.begin();
  for (size_t place = 0; place < tensors_.size(); ++place) {
    for (; shared != shared_uses_.end() && shared->tensors_before == place; ++shared) {
      names.push_back({shared->name, output});
    }
    if (tensors_[place].name != kSharedEmbeddingsName) {
      names.push_back({tensors_[place].name, static_cast<int>(place)});
    }
  }
  return names;
}

const TensorInfo& TensorTable::TensorOf(const Segment& segment) const {
  return std::ranges::upper_bound(tensors_, segment.first, {}, &TensorInfo::first)[-1];
}

int64_t TensorTable::SecondGapAt(int64_t element) const {
  const auto next = std::ranges::lower_bound(tensors_, element, {}, &TensorInfo::first);
  return next == tensors_.end() ? muon_count_ : next->second_gap;
}

bool TensorTable::MayStartShard(const Segment& segment) const {
  const TensorInfo& tensor = TensorOf(segment);
  return tensor.role == Role::kEmbeddings || tensor.first == segment.first;
}

void InitialValues(const TensorInfo& tensor, uint64_t seed, std::span<float> values) {
  std::ranges::fill(values, 0);
  for (size_t i = 0; !tensor.means.empty() && i < values.size(); ++i) {
    values[i] = tensor.means[i % tensor.means.size()];
  }
  if (tensor.deviation == 0) return;
  const uint64_t stream = StreamNamed(tensor.name);
  for (size_t first = 0; first < values.size(); first += 4) {
    const std::array<float, 4> normals = RandomNormals(seed, stream, (tensor.offset + first) / 4);
    for (size_t i = 0; i < normals.size() && first + i < values.size(); ++i) {
      values[first + i] += tensor.deviation * normals[i];
    }
  }
}

}  // namespace deeppipe
