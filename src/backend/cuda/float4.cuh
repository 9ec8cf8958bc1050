#pragma once

// Four neighbouring columns of a row.

#include "backend/cuda/device_math.cuh"

namespace bellows::cuda {

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator*(float a, float4 b) {
  return {a * b.x, a * b.y, a * b.z, a * b.w};
}

__device__ __forceinline__ float dot(float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x)));
}

__device__ __forceinline__ void store_bf16(Bf16* address, float4 value) {
  store(address, uint2{pack_bf16(value.x, value.y), pack_bf16(value.z, value.w)});
}

}  // namespace bellows::cuda
