#pragma once

// Where a lane's 16 pairs of codes sit in its words. A pair has the same place in both halves of a word.
//
// A narrow code becomes a bf16 by being masked into the 7-bit mantissa of a power of two. Codes that reach
// the mantissa together share a shift, so each place has two parts: the shift, and the bit at which the code
// then starts. A fourth 2-bit code, at kSubnormalBit, reaches into the exponent, so it is masked alone:
// bf16's subnormals and first normals are evenly spaced, and it reads as the code times 2^-127.

#include <cstdint>
#include <type_traits>

#include "backend/cuda/linear/layout.h"

namespace bellows::cuda {

struct CodePlace {
  int word;
  int shift;
  int bit;
};

inline constexpr int kSubnormalBit = 6;

/// Five 3-bit codes, or three 5-bit ones, leave the top bit of each half free; the words' top bits are this
/// pair's code.
inline constexpr int kScatteredPair = 15;

/// Two 6-bit codes leave four bits of each half free. Pair kFirstSplitPair + i has its low four bits there in
/// word i, and its high two in word 4 + i / 2.
inline constexpr int kFirstSplitPair = 12;
constexpr int split_high_bit(int pair) { return 12 + pair % 2 * 2; }

constexpr CodePlace code_place(int bits, int pair) {
  switch (bits) {
    case 2:
      return {pair / 8, pair % 8 / 4 * 8, pair % 4 * 2};
    case 3: {
      // The shift of a word's fifth code also brings its top bit to bit 3 + word, ready for the scattered
      // pair.
      const int word = pair / 5;
      const int code = pair % 5;
      return code == 4 ? CodePlace{word, 12 - word, word} : CodePlace{word, code / 2 * 6, code % 2 * 3};
    }
    default: {
      const int per_word = 16 / bits;
      return {pair / per_word, pair % per_word * bits, 0};
    }
  }
}

/// Calls `visit` with the width of a panel's codes as a compile-time constant.
template <typename Visitor>
[[gnu::always_inline]] constexpr void with_bits(int bits, Visitor visit) {
  switch (bits) {
    case 2:
      return visit(std::integral_constant<int, 2>{});
    case 3:
      return visit(std::integral_constant<int, 3>{});
    case 4:
      return visit(std::integral_constant<int, 4>{});
    case 8:
      return visit(std::integral_constant<int, 8>{});
    default:
      return visit(std::integral_constant<int, 16>{});
  }
}

}  // namespace bellows::cuda
