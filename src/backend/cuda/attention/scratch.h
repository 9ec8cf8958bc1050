#pragma once

#include "backend/arena.h"
#include "backend/cuda/attention/scores.h"
#include "backend/cuda/attention/splits.h"

namespace bellows::cuda {

inline constexpr int kMaxHeadsPerKeyHead = 24;
inline constexpr int kMaxIndexDim = 256;

struct ReplyScratch {
  Partials partials;
  const std::byte** far_rows = nullptr;  // [rows, top_blocks]: where each selected block is to be read
};

ReplyScratch reply_scratch(Arena& scratch, const AttentionShape& shape, int rows, int context);
Partials prompt_partials(Arena& scratch, const AttentionShape& shape, int rows, int context);

/// The scores of a slice that fits in scratch memory. It has no rows if none can have blocks to choose among.
Scores plan_scores(Arena& scratch, const AttentionShape& shape, const StepLimits& limits);

/// Throws Error if the kernels cannot run this shape at this context.
size_t attention_scratch_bytes(const AttentionShape& shape, const StepLimits& limits);

}  // namespace bellows::cuda
