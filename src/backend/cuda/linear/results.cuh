#pragma once

// Writing a lane's results: four neighbouring rows of a panel, from `panel_row` on, for one input row.

#include "backend/cuda/float4.cuh"
#include "backend/cuda/linear/layout.h"
#include "backend/cuda/linear/linear.h"

namespace bellows::cuda {

/// A lane's sums for input row 2t + `odd` of an mma's eight, from the two tiles of its strip.
__device__ __forceinline__ float4 lane_sums(const float* tile0, const float* tile1, int odd) {
  return {tile0[odd], tile0[2 + odd], tile1[odd], tile1[2 + odd]};
}

/// What the sums have yet to be multiplied by.
__device__ __forceinline__ float4 row_scales(const Panel& panel, int panel_row) {
  return panel.row_scales != nullptr ? load<float4>(panel.row_scales + panel_row) : float4{1, 1, 1, 1};
}

__device__ __forceinline__ float4 silu(float4 x) { return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)}; }

template <typename T>
__device__ __forceinline__ T* result_address(ProductOut out, const Panel& panel, int panel_row, int row) {
  return static_cast<T*>(out.data) + static_cast<ptrdiff_t>(row) * out.stride + panel.column + panel_row;
}

__device__ __forceinline__ void write_floats(float* address, const Panel& panel, int panel_row, float4 sums) {
  if (panel.whole_vectors()) return store(address, sums);
  const int count = panel.rows - panel_row;
  address[0] = sums.x;
  if (count > 1) address[1] = sums.y;
  if (count > 2) address[2] = sums.z;
  if (count > 3) address[3] = sums.w;
}

}  // namespace bellows::cuda
