#pragma once

#include <utility>

#include "backend/cuda/device_math.cuh"
#include "backend/cuda/linear/tile_codes.h"
#include "checkpoint/weight_format.h"

namespace bellows::cuda {

/// A lane's share of a tile as mma operands: [step of 16 columns][register].
using TileFragments = uint32_t[4][4];

constexpr uint32_t in_both_halves(uint32_t half) { return half * 0x00010001U; }
constexpr uint32_t bf16_pair(float value) { return in_both_halves(Bf16::from(value).bits); }

__device__ __forceinline__ uint32_t add_bf16(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  constexpr uint32_t kOne = bf16_pair(1);
  return fma_bf16(a, kOne, b);
#endif
}

/// The bf16 pair in whose mantissas bit kBit is worth 1.
template <int kBit>
inline constexpr uint32_t kCodeBase = bf16_pair(128 >> kBit);

/// From kCodeBase + code to code - 2^(kBits - 1), exactly.
template <int kBits, int kBit>
__device__ __forceinline__ uint32_t centre_codes(uint32_t biased) {
  constexpr uint32_t kOffset = bf16_pair(-(128 >> kBit) - (1 << (kBits - 1)));
  return add_bf16(biased, kOffset);
}

template <int kBits, int kPair>
__device__ __forceinline__ uint32_t decode_pair(const uint32_t (&words)[kBits]) {
  if constexpr (kBits == 3 && kPair == kScatteredPair) {
    uint32_t biased = kCodeBase<3>;
#pragma unroll
    for (int word = 0; word < 3; ++word)
      biased = mask_or(words[word] >> (12 - word), in_both_halves(8 << word), biased);
    return centre_codes<3, 3>(biased);
  } else if constexpr (kBits == 5 && kPair == kScatteredPair) {
    uint32_t biased = kCodeBase<0>;
#pragma unroll
    for (int word = 0; word < 5; ++word)
      biased = mask_or(words[word] >> (15 - word), in_both_halves(1 << word), biased);
    return centre_codes<5, 0>(biased);
  } else if constexpr (kBits == 6 && kPair >= kFirstSplitPair) {
    constexpr int kIndex = kPair - kFirstSplitPair;
    const uint32_t low = mask_or(words[kIndex] >> 12, in_both_halves(0x0f), kCodeBase<0>);
    return centre_codes<6, 0>(
        mask_or(words[4 + kIndex / 2] >> (split_high_bit(kPair) - 4), in_both_halves(0x30), low));
  } else {
    constexpr CodePlace kPlace = code_place(kBits, kPair);
    const uint32_t word = words[kPlace.word] >> kPlace.shift;
    if constexpr (kBits == 16) {
      return word;
    } else if constexpr (kBits == 8) {
      // (128 + the low seven bits) - (128 or 256): the sign bit lands on the exponent.
      constexpr uint32_t kMinus128 = bf16_pair(-128);
      return add_bf16(mask_or(word, in_both_halves(0x7f), kCodeBase<0>),
                      mask_or(word, in_both_halves(0x80), kMinus128));
    } else if constexpr (kPlace.bit == kSubnormalBit) {
      static_assert(kBits == 2);
      constexpr uint32_t kToOnes = bf16_pair(0x1p127F);
      constexpr uint32_t kMinus2 = bf16_pair(-2);
      return fma_bf16(word & in_both_halves(3 << kSubnormalBit), kToOnes, kMinus2);
    } else {
      return centre_codes<kBits, kPlace.bit>(
          mask_or(word, in_both_halves(((1 << kBits) - 1) << kPlace.bit), kCodeBase<kPlace.bit>));
    }
  }
}

template <int kBits, int... kPairs>
__device__ __forceinline__ void decode_pairs(const uint32_t (&words)[kBits], TileFragments& out,
                                             std::integer_sequence<int, kPairs...> /*pairs*/) {
  ((out[kPairs / 4][kPairs % 4] = decode_pair<kBits, kPairs>(words)), ...);
}

/// Reads the lane's share of a tile, before any scale.
template <int kBits>
__device__ __forceinline__ void decode_tile(const std::byte* tile, int lane, TileFragments& out) {
  constexpr int kRun = word_run(kBits);
  struct alignas(4 * kRun) Run {
    uint32_t words[kRun];
  };
  uint32_t words[kBits];
#pragma unroll
  for (int first = 0; first < kBits; first += kRun) {
    const Run run = load<Run>(tile + 4 * word_place(kBits, lane, first));
#pragma unroll
    for (int i = 0; i < kRun; ++i) words[first + i] = run.words[i];
  }
  decode_pairs(words, out, std::make_integer_sequence<int, kTilePairs>{});
}

/// The bytes from a tile in shared memory to the lane's address for decode_shared_tile.
constexpr int shared_tile_offset(int bits, int lane) {
  return bits == 3 ? lane % 24 * 16 : 4 * word_place(bits, lane, 0);
}

/// decode_tile from shared memory, where one ldmatrix takes the place of a 3-bit tile's three loads.
template <int kBits>
__device__ __forceinline__ void decode_shared_tile(const std::byte* address, TileFragments& out) {
  if constexpr (kBits == 3) {
    uint32_t words[4];
    load_matrices(words, address);
    decode_pairs<3>({words[0], words[1], words[2]}, out, std::make_integer_sequence<int, kTilePairs>{});
  } else {
    decode_tile<kBits>(address, 0, out);
  }
}

/// The magnitudes of four of kLevelTable's levels, a byte each.
constexpr uint32_t level_magnitudes(int first) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const int8_t level = kLevelTable[first + i];
    word |= static_cast<uint32_t>(level < 0 ? -level : level) << 8 * i;
  }
  return word;
}

/// The same for codes of kLevelTable, of which a lane's byte i holds pair i. The table's first half is
/// negative and its second positive. A code yields zero from the half that it is not in, so its level is (128
/// + one magnitude) - (128 + the other).
__device__ __forceinline__ void look_up_tile(const std::byte* tile, int lane, TileFragments& out) {
  constexpr uint32_t kMagnitudes[4] = {level_magnitudes(0), level_magnitudes(4), level_magnitudes(8),
                                       level_magnitudes(12)};
  constexpr uint32_t kPlus128 = bf16_pair(128);
  constexpr uint32_t kMinus128 = bf16_pair(-128);
  const auto run = load<uint4>(tile + 4 * word_place(4, lane, 0));
  const uint32_t words[4] = {run.x, run.y, run.z, run.w};
#pragma unroll
  for (int pair = 0; pair < kTilePairs; pair += 2) {
    const uint32_t codes = words[pair / 4] >> pair % 4 * 8;
    const uint32_t below = permute_bytes(kMagnitudes[0], kMagnitudes[1], codes);
    const uint32_t above = permute_bytes(kMagnitudes[2], kMagnitudes[3], codes ^ 0x8888);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t spread = i == 0 ? 0x1514 : 0x1716;
      out[pair / 4][pair % 4 + i] =
          add_bf16(permute_bytes(kPlus128, above, spread), permute_bytes(kMinus128, below, spread));
    }
  }
}

/// The scales of the lane's two rows of a tile, as a pair. `scales` is at Panel::scale_offset.
__device__ __forceinline__ uint32_t tile_scales(const std::byte* scales, int lane, int tile) {
  return load<uint32_t>(scales + sizeof(Bf16) * pair_row(lane, tile, 0));
}

/// Multiplies each weight by its row's scale, rounding to bf16.
__device__ __forceinline__ void scale_tile(TileFragments& fragments, uint32_t scales) {
  const uint32_t by_row[2] = {__byte_perm(scales, 0, 0x1010), __byte_perm(scales, 0, 0x3232)};
#pragma unroll
  for (int pair = 0; pair < kTilePairs; ++pair) {
    uint32_t& weights = fragments[pair / 4][pair % 4];
    weights = fma_bf16(weights, by_row[pair % 2], 0);
  }
}

}  // namespace bellows::cuda
