#pragma once

#include <cmath>

#include "backend/cuda/device_math.cuh"
#include "backend/cuda/sampling/groups.h"

namespace bellows::cuda::sampling {

/// Makes a float's bits rise as its value falls. Its own inverse.
__device__ __forceinline__ uint32_t reverse_order(uint32_t bits) {
  return bits >> 31 != 0 ? bits : bits ^ 0x7fffffffU;
}

__device__ __forceinline__ Key make_key(float logit, Token token) {
  const float plain = fmaxf(logit, -INFINITY) + 0.0F;  // neither NaN nor -0
  return Key{reverse_order(__float_as_uint(plain))} << kTokenBits | static_cast<uint32_t>(token);
}

__device__ __forceinline__ float logit_of(Key key) {
  return __uint_as_float(reverse_order(static_cast<uint32_t>(key >> kTokenBits)));
}

__device__ __forceinline__ Token token_of(Key key) { return static_cast<Token>(key & kLastToken); }

__device__ __forceinline__ Key earlier(Key a, Key b) { return a < b ? a : b; }

template <int kLanes = kWarp>
__device__ __forceinline__ Key warp_earliest(Key key) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    key = earlier(key, __shfl_xor_sync(kAllLanes, key, distance));
  }
  return key;
}

}  // namespace bellows::cuda::sampling
