#pragma once

#include <span>
#include <vector>

#include "backend/arena.h"
#include "memory/cache_layout.h"
#include "memory/gap.h"

namespace bellows {

/// The device memory of every sparse layer's FarCache. The planner runs the constructor over an empty Arena
/// to learn its size.
struct FarCaches {
  /// `slots` is for each layer, and a multiple of FarCache::kWays. With 0 they take no memory. A layer's rows
  /// go into one of the `gaps` of `lent` if they fit there.
  FarCaches(const CacheLayout& layout, int slots, Arena& arena, std::vector<Gap> gaps,
            std::span<std::byte> lent = {});

  std::vector<FarCache> layers;             // empty ones where a layer is not sparse
  std::span<std::byte> counters;            // FarCache::Counters [layers]
  std::span<std::byte> tags_and_last_used;  // of all layers: zeros here empty the caches
};

}  // namespace bellows
