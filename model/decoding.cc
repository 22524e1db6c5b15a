#include "model/decoding.h"

#include <algorithm>

#include "model/description.h"

namespace deeppipe {

// Enough for the longest search, and for a batch full of usual ones if the whole model's cache
// stays small.
CacheRows MostCacheRows(const ModelSpec& spec, int beam, int longest) {
  constexpr int64_t kSmallBytes = int64_t{1} << 30;
  const int64_t row_bytes = ModelDescription(spec).DecoderCacheWidths().history *
                            SizeOf(spec.precision) * spec.depth.decoder;
  const int64_t usual = std::min(kSmallBytes / row_bytes, int64_t{3} * beam * spec.capacity);
  return {static_cast<int>(std::max(int64_t{beam} * longest, usual)), spec.capacity};
}

std::vector<LayerCache> LayerCache::Bind(Arena& arena, const ModelSpec& spec, CacheRows rows,
                                         FunctionRef<bool(int layer)> wanted) {
  std::vector<LayerCache> caches(spec.depth.decoder);
  const CacheWidths widths = ModelDescription(spec).DecoderCacheWidths();
  for (int layer = 0; layer < spec.depth.decoder; ++layer) {
    if (!wanted(layer)) continue;
    caches[layer] = {arena.Take(spec.precision, rows.history, widths.history),
                     arena.Take(spec.precision, rows.source, widths.source)};
  }
  return caches;
}

}  // namespace deeppipe
