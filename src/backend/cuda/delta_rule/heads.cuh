#pragma once

#include <cuda_runtime.h>

#include "arch/shapes.h"

namespace bellows::cuda::delta {

enum Part : uint8_t { Query, Key, Value };
inline constexpr int kParts = 3;
inline constexpr int kHistory = DeltaShape::kConvTaps - 1;

/// A value head and the key head that it reads.
struct Heads {
  int key = 0;
  int value = 0;

  [[nodiscard]] constexpr int conv(const DeltaShape& shape, int part) const {
    return part * shape.key_heads + (part == Value ? value : key);
  }
};

/// A block for each value head (x and y) of each sequence (z), laid out so that none has to divide.
inline dim3 head_blocks(const DeltaShape& shape, int sequences) {
  return dim3(shape.value_heads / shape.key_heads, shape.key_heads, sequences);
}

__device__ __forceinline__ Heads block_heads() {
  return {static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x)};
}

/// Of the blocks that share a key head, the first keeps the history of its convolutions.
__device__ __forceinline__ bool keeps_history(int part) { return part == Value || blockIdx.x == 0; }

}  // namespace bellows::cuda::delta
