#pragma once

// out [rows, width] = input [rows, depth] weights[width, depth]^T, all row-major without gaps, with `width`
// and `depth` multiples of 8. Each result is one sum in order of depth, whatever the number of rows.

#include "backend/cuda/context.h"
#include "base/numeric.h"

namespace bellows::cuda {

struct DenseProduct {
  const Bf16* input;
  const Bf16* weights;
  int rows;
  int width;
  int depth;
};

void dense_gemm(const Context& context, const DenseProduct& product, float* out);

/// If `gate`, `out` holds the gate's results and each becomes silu(itself) times the new one.
void dense_gemm(const Context& context, const DenseProduct& product, Bf16* out, bool gate);

}  // namespace bellows::cuda
