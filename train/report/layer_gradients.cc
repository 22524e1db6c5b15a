#include "train/report/layer_gradients.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "train/report/inspection.h"

namespace deeppipe {
namespace {

std::string NameOfLayer(Depth depth, int64_t layer) {
  return layer < depth.encoder ? fmt::format("encoder layer {}", layer)
                               : fmt::format("decoder layer {}", layer - depth.encoder);
}

}  // namespace

std::vector<double> LayerGradientNorms(const ModelSpec& spec, std::span<const double> squares) {
  const TensorTable table = WholeTable(spec);
  std::vector<double> norms(spec.depth.total());
  for (size_t i = 0; i < squares.size(); ++i) {
    const std::optional<LayerId> layer = table.TensorOf(table.segments()[i]).layer;
    if (layer) norms[layer->Number(spec.depth)] += squares[i];
  }
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

// What is not finite spreads up through the forward pass, and down through the backward pass.
std::string FirstAtFault(Engine& engine, const Feed& feed, int bad_microbatch,
                         std::span<const double> squares) {
  const Depth depth = engine.spec().depth;
  if (bad_microbatch >= 0) {
    const std::vector<double> flags = Inspector(engine).Run(feed, bad_microbatch).not_finite;
    const int64_t layer = std::ranges::find(flags, 1.0) - flags.begin();
    if (layer < depth.total()) return NameOfLayer(depth, layer) + "'s output";
  }
  const std::vector<double> norms = LayerGradientNorms(engine.spec(), squares);
  for (int layer = depth.total() - 1; layer >= 0; --layer) {
    if (!std::isfinite(norms[layer])) return NameOfLayer(depth, layer) + "'s gradient";
  }
  return "the gradient of the embeddings, below layer 0";
}

}  // namespace deeppipe
