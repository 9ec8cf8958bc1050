#pragma once

// What the files of this folder offer one another.

#include <cmath>
#include <numbers>
#include <type_traits>

#include "backend/cuda/attention/splits.h"
#include "backend/cuda/context.h"
#include "backend/ops/attention.h"

namespace bellows::cuda {

inline constexpr int kMaxHeadsPerKeyHead = 48;
inline constexpr int kMaxIndexDim = 256;

/// Throws Error if the context has more blocks than one multiprocessor can choose among.
size_t selection_scratch_bytes(const AttentionShape& shape, const StepLimits& limits);

void attend_reply(const Context& context, const StepView& step, const AttentionOp& op,
                  const Partials& partials);

/// Attends to each prompt row's selected blocks, as one split.
void attend_far_blocks(const Context& context, const StepView& step, const AttentionOp& op,
                       const Partials& far);

/// Continues from `far` over each prompt row's window.
void attend_windows(const Context& context, const StepView& step, const AttentionOp& op, const Partials& far);

/// A key's weight is 2^(score_scale * q . k).
inline float score_scale(const AttentionShape& shape) {
  return std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(shape.head_dim));
}

/// Calls `action` with the head width as a compile-time constant.
template <typename Action>
void with_head_dim(const AttentionShape& shape, const Action& action) {
  if (shape.head_dim == 64) action(std::integral_constant<int, 64>{});
  if (shape.head_dim == 128) action(std::integral_constant<int, 128>{});
  if (shape.head_dim == 256) action(std::integral_constant<int, 256>{});
}

}  // namespace bellows::cuda
