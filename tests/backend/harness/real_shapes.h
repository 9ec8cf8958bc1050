#pragma once

// Volundr 32B. Tests at these shapes have "Real" in their names, so that slow tools can leave them out.

#include "arch/shapes.h"

namespace bellows::test {

inline constexpr int kRealWidth = 5120;
inline constexpr int kRealFeedForward = 17408;
inline constexpr int kRealVocabulary = 248320;

inline constexpr ResidualShape kRealResidual{
    .width = kRealWidth, .streams = 4, .sinkhorn_rounds = 10, .norm_eps = 1e-6F};

inline constexpr DeltaShape kRealDelta{
    .key_heads = 16, .value_heads = 48, .head_dim = 128, .decay_rank = 128, .norm_eps = 1e-6F};

inline constexpr AttentionShape kRealFullAttention{
    .heads = 24, .kv_heads = 4, .head_dim = 256, .rotary_dim = 64, .gated = true, .norm_eps = 1e-6F};

inline constexpr AttentionShape kRealSparseAttention = [] {
  AttentionShape shape = kRealFullAttention;
  shape.window = 4096;
  shape.block = 4;
  shape.top_blocks = 512;
  shape.index_heads = 4;
  shape.index_dim = 128;
  return shape;
}();

}  // namespace bellows::test
