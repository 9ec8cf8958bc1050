#pragma once

// The warpgroup products and tensor copies of capability 9.0, over CUTLASS's wrappers. Weights come from
// registers, and inputs from slabs in shared memory whose rows are swizzled over 128 bytes.

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutlass/arch/reg_reconfig.h>

#include <utility>

#include "backend/cuda/linear/input_map.h"
#include "backend/cuda/linear/ring.cuh"
#include "backend/cuda/linear/tile_decoder.cuh"

namespace bellows::cuda {

inline constexpr int kWarpgroup = 128;
inline constexpr int kSwizzleBytes = 1024;  // eight input rows of one slab

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace gmma = cute::SM90::GMMA;

template <int kRows>
struct Instruction;
template <>
struct Instruction<8> : gmma::MMA_64x8x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<16> : gmma::MMA_64x16x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<32> : gmma::MMA_64x32x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<48> : gmma::MMA_64x48x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<64> : gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<96> : gmma::MMA_64x96x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<128> : gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
template <>
struct Instruction<160> : gmma::MMA_64x160x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};

/// Tells wgmma where a slab begins.
__device__ __forceinline__ uint64_t describe_inputs(const std::byte* slab) {
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{kSwizzleBytes >> 4} << 32 | uint64_t{1} << 16;
  return kLayout | (shared_address(slab) & 0x3ffff) >> 4;
}

/// Keeps the compiler from moving uses of the sums across this point.
template <int kCount>
__device__ __forceinline__ void pin_sums(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

template <int kCount, int... kSums>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t inputs,
                                      bool adds, std::integer_sequence<int, kSums...> /*sums*/) {
  Instruction<2 * kCount>::fma(a[0], a[1], a[2], a[3], inputs, sums[kSums]...,
                               adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

/// Starts to multiply the warpgroup's tiles by a slab of 2 kCount input rows, as one batch. The result is
/// added to `sums` or replaces them. They and the weights are in use until the batch has been waited for.
template <int kCount>
__device__ __forceinline__ void start_tile(float (&sums)[kCount], TileFragments& weights, uint64_t inputs,
                                           bool adds) {
#pragma unroll
  for (int i = 0; i < kTilePairs; ++i) cute::warpgroup_fence_operand(weights[i / 4][i % 4]);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    // The address in a descriptor counts 16 bytes.
    wgmma(sums, weights[step], inputs + 2 * step, adds || step > 0,
          std::make_integer_sequence<int, kCount>{});
  }
  cute::warpgroup_commit_batch();
}

/// One thread calls this to bring a box of map_inputs() into a stage.
__device__ __forceinline__ void copy_slab(const CUtensorMap& inputs, int column, int row, std::byte* to,
                                          Barrier& filled) {
  cute::SM90_TMA_LOAD_2D::copy(&inputs, reinterpret_cast<uint64_t*>(&filled),
                               static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), to, column,
                               row);
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

}  // namespace bellows::cuda
