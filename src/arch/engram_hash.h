#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/numeric.h"

namespace bellows {

inline constexpr int kMaxEngramOrder = 8;

/// The row, in a table of `rows`, of the n-gram of `order` ids that ends with ids.back(). If `ids` is shorter
/// than that, it must start where the sequence does. An id of -1 also stands for "before the start".
constexpr int engram_row(std::span<const Token> ids, int order, int rows) {
  constexpr std::array<uint64_t, 5> kPrimes = {1000003, 1000033, 1000037, 1000039, 1000081};
  constexpr uint64_t kLow61Bits = (uint64_t{1} << 61) - 1;
  uint64_t code = 0;
  for (int step = 0; step < order; ++step) {
    const auto back = static_cast<size_t>(order - step);
    const int64_t id = back <= ids.size() ? ids[ids.size() - back] : -1;
    code = (code * kPrimes[step % kPrimes.size()] + static_cast<uint64_t>(id + 1)) & kLow61Bits;
  }
  return static_cast<int>(code % static_cast<uint64_t>(rows));
}

}  // namespace bellows
