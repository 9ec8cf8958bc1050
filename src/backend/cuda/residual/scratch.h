#pragma once

#include <algorithm>

#include "backend/arena.h"

namespace bellows::cuda {

/// The widest row that the residual kernels hold in registers.
inline constexpr int kMaxWidth = 8192;

/// The mHC kernels cut a row into slices. Each leaves its dot products, then the lower half of a Gram matrix.
inline constexpr int kSliceColumns = 512;
inline constexpr int kHyperSums =
    ResidualShape::kHyperCoefficients + ResidualShape::kHyperStreams * (ResidualShape::kHyperStreams + 1) / 2;

constexpr int hyper_slices(int width) { return ceil_div(width, kSliceColumns); }

struct ResidualScratch {
  ResidualScratch(Arena& arena, int width, size_t rows)
      : increment{arena.take<float>(rows * FloatRows::stride_for(width)), width},
        sums(arena.take<float>(rows * hyper_slices(width) * kHyperSums)) {}

  FloatRows increment;
  float* sums;
};

inline size_t residual_scratch_bytes(const ResidualShape& shape, const StepLimits& limits) {
  require(shape.width <= kMaxWidth && shape.width % 8 == 0,
          "the GPU needs a hidden size that is a multiple of 8 and at most {}, not {}: pass --device cpu",
          kMaxWidth, shape.width);
  Arena arena;
  const ResidualScratch scratch(arena, shape.width, std::max(limits.prompt_rows, limits.reply_rows));
  return arena.used();
}

}  // namespace bellows::cuda
