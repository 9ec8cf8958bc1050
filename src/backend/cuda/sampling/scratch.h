#pragma once

#include "backend/arena.h"
#include "backend/cuda/sampling/groups.h"

namespace bellows::cuda {
namespace sampling {

inline Key* take_leaders(Arena& arena, int candidates, int rows) {
  return arena.take<Key>(static_cast<size_t>(rows) * group_count(candidates));
}

}  // namespace sampling

inline size_t sampling_scratch_bytes(int vocabulary, const StepLimits& limits) {
  require(vocabulary <= sampling::kLastToken + 1,
          "the GPU samples from at most {} tokens, not {}; use --device cpu", sampling::kLastToken + 1,
          vocabulary);
  Arena arena;
  sampling::take_leaders(arena, vocabulary, limits.reply_rows);
  return arena.used();
}

}  // namespace bellows::cuda
