#pragma once

// What the files of this folder offer one another.

#include <cmath>
#include <numbers>

#include "backend/cuda/attention/scratch.h"
#include "backend/cuda/context.h"
#include "backend/ops/attention.h"

namespace bellows::cuda {

/// Brings the selected blocks that are in host frames into the far cache, and says where each block is.
void fetch_far_rows(const Context& context, const StepView& step, const AttentionOp& op,
                    const std::byte** far_rows);

/// Without `far_rows` it reads the selected blocks in their pages. With them it also ends the far cache's
/// step.
void attend_reply(const Context& context, const StepView& step, const AttentionOp& op,
                  const ReplyScratch& scratch);

/// Attends to each prompt row's selected blocks, as one split.
void attend_far_blocks(const Context& context, const StepView& step, const AttentionOp& op,
                       const Partials& far);

/// Continues from `far` over each prompt row's window.
void attend_windows(const Context& context, const StepView& step, const AttentionOp& op, const Partials& far);

/// A key's weight is 2^(score_scale * q . k).
inline float score_scale(const AttentionShape& shape) {
  return std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(shape.head_dim));
}

/// Calls action.operator()<head width, cache format>().
template <typename Action>
void with_cache_type(const AttentionOp& op, const Action& action) {
  const auto with_width = [&]<int kDim>() {
    if (op.cache.format == CacheFormat::Int8) {
      action.template operator()<kDim, CacheFormat::Int8>();
    } else {
      action.template operator()<kDim, CacheFormat::Native>();
    }
  };
  if (op.shape.head_dim == 64) with_width.template operator()<64>();
  if (op.shape.head_dim == 128) with_width.template operator()<128>();
  if (op.shape.head_dim == 256) with_width.template operator()<256>();
}

}  // namespace bellows::cuda
