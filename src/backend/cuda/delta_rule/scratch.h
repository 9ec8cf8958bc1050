#pragma once

#include <algorithm>

#include "backend/arena.h"
#include "backend/cuda/delta_rule/chunks.h"

namespace bellows::cuda {

/// Bounds the scratch memory: 2,048 rows and the ragged ends of a few spans. A larger step takes several
/// slabs.
inline constexpr int kMaxSlabChunks = 144;

inline int slab_chunks(const StepLimits& limits) {
  const int ragged_ends = limits.sequences * 2 * (delta::kChunk - 1);
  return std::min({(limits.prompt_rows + ragged_ends) / delta::kChunk, limits.prompt_rows, kMaxSlabChunks});
}

inline std::byte* take_slab(Arena& arena, const DeltaShape& shape, const StepLimits& limits) {
  const size_t chunk_bytes =
      delta::with_head_dim(shape, [](auto dim) { return sizeof(delta::Chunk<dim()>); });
  return arena.take<std::byte>(chunk_bytes * shape.value_heads * slab_chunks(limits));
}

inline size_t delta_rule_scratch_bytes(const DeltaShape& shape, const StepLimits& limits) {
  require(shape.head_dim == 32 || shape.head_dim == 64 || shape.head_dim == 128,
          "the GPU runs delta-rule heads of width 32, 64 or 128, not {}; use --device cpu", shape.head_dim);
  require(shape.decay_rank % 16 == 0 && shape.decay_rank <= delta::kMaxDecayRank,
          "the GPU runs decay ranks that are multiples of 16 up to {}, not {}; use --device cpu",
          delta::kMaxDecayRank, shape.decay_rank);
  Arena arena;
  take_slab(arena, shape, limits);
  return arena.used();
}

}  // namespace bellows::cuda
