#pragma once

// The keys and values of a cache row, on their way to shared memory. Vector 2m is key head m's key, and
// vector 2m + 1 its value.

#include "backend/cuda/device_math.cuh"
#include "backend/ops/attention.h"

namespace bellows::cuda {

/// Neighbouring lanes that copy one vector together.
inline constexpr int kLanesPerVector = 8;

/// Where an int8 row of `vectors` vectors keeps one's scale.
constexpr int scale_offset(int vectors, int width, int vector) {
  return vectors * width + vector * static_cast<int>(sizeof(float));
}

/// Two of a word's four int8 codes, from `first` on, as bf16.
__device__ __forceinline__ uint32_t dequantised_pair(uint32_t codes, int first, float scale) {
  const auto code = [&](int i) { return static_cast<float>(static_cast<int8_t>(codes >> (8 * i))); };
  return pack_bf16(code(first) * scale, code(first + 1) * scale);
}

/// Copies this lane's share of a vector as bf16, or zeros if it is not `present`. A bf16 vector goes by
/// copy_async; an int8 one is there on return.
template <int kDim, CacheFormat kFormat>
__device__ __forceinline__ void copy_vector(Bf16* shared, const std::byte* row, int vector, int vectors,
                                            bool present = true) {
  constexpr int kStep = 8 * kLanesPerVector;
  const int first = static_cast<int>(threadIdx.x) % kLanesPerVector * 8;
  Bf16* to = shared + first;
  if constexpr (kFormat == CacheFormat::Native) {
    const std::byte* from = row + (vector * kDim + first) * 2;
#pragma unroll
    for (int column = 0; column < kDim; column += kStep) copy_async(to + column, from + 2 * column, present);
  } else {
    const std::byte* from = row + (vector * kDim + first);
    const float scale = present ? load<float>(row + scale_offset(vectors, kDim, vector)) : 0;
    uint2 codes[kDim / kStep];
#pragma unroll
    for (int i = 0; i < kDim / kStep; ++i) codes[i] = load<uint2>(from + i * kStep);
#pragma unroll
    for (int i = 0; i < kDim / kStep; ++i) {
      store(to + i * kStep,
            make_uint4(dequantised_pair(codes[i].x, 0, scale), dequantised_pair(codes[i].x, 2, scale),
                       dequantised_pair(codes[i].y, 0, scale), dequantised_pair(codes[i].y, 2, scale)));
    }
  }
}

}  // namespace bellows::cuda
