#pragma once

#include <cstdint>

#include "backend/cuda/hardware.h"
#include "base/numeric.h"

namespace bellows::cuda::sampling {

/// A token and its logit as one integer, which rises along the ranking.
using Key = uint64_t;

inline constexpr int kTokenBits = 19;
inline constexpr Token kLastToken = (1 << kTokenBits) - 1;
inline constexpr Key kNoKey = ~Key{0};

/// Tokens go in groups, four to each lane of a warp. A group's leader is its least key.
inline constexpr int kGroupTokens = 4 * kWarp;
inline constexpr int kMaxGroups = (kLastToken + 1) / kGroupTokens;

constexpr int group_count(int candidates) { return ceil_div(candidates, kGroupTokens); }

}  // namespace bellows::cuda::sampling
