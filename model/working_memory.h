// Sizes and lays out the memory that the layers share: the scratch, and the caches of decoding.
#pragma once

#include <vector>

#include "model/pass/decoding.h"
#include "model/pass/scratch.h"
#include "model/spec/spec.h"
#include "runtime/arena.h"
#include "runtime/function_ref.h"

namespace deeppipe {

struct ScratchOptions {
  bool backward = true;
  int logit_rows = 0;   // 0 where no slice of the vocabulary head runs.
  int last_slices = 1;  // Those of the last stage, whose exponentials are all held at once.
};

Scratch BindScratch(Arena& arena, const ModelSpec& spec, const ScratchOptions& options);

// The rows that a layer's cache has.
struct CacheRows {
  int history = 0;
  int source = 0;
};

// The most that one batch of searches takes, if no hypothesis reads more than `longest` tokens.
// It does not depend on the layout, so neither do the batches.
CacheRows MostCacheRows(const ModelSpec& spec, int beam, int longest);

// One for each decoder layer. Only those for which `wanted` holds get memory.
std::vector<LayerCache> BindCaches(Arena& arena, const ModelSpec& spec, CacheRows rows,
                                   FunctionRef<bool(int layer)> wanted);

}  // namespace deeppipe
