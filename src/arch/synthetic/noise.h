#pragma once

// Random tensor contents that cost nothing to keep: each 64-bit word is a function of a seed and its index,
// so any range can be made in any order, on any thread, at gigabytes a second.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "checkpoint/tensor.h"

namespace bellows::synthetic {

class Noise {
 public:
  explicit Noise(std::string_view name);

  /// One step of wyrand, from any point of its sequence.
  [[nodiscard]] uint64_t word(uint64_t index) const {
    const uint64_t state = seed_ + index * 0xa0761d6478bd642fU;
    const auto product = static_cast<__uint128_t>(state) * (state ^ 0xe7037ed1a0b428dbU);
    return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
  }

  /// Above 0 and at most 1.
  [[nodiscard]] float unit(uint64_t index) const {
    return static_cast<float>((word(index) >> 40) + 1) * 0x1p-24F;
  }

  /// From -1 to 1.
  [[nodiscard]] float centred(uint64_t index) const { return 2 * unit(index) - 1; }

 private:
  uint64_t seed_ = 0;
};

/// Writes the words from `first_word` on. `out` is a whole number of words, without alignment.
using Fill = std::function<void(size_t first_word, std::span<std::byte> out)>;

Tensor::Reader as_reader(Fill fill);

Fill zeros();

/// Bf16 values of either sign, spread over four octaves.
Fill random_values(Noise noise, float rms);

/// Nibbles that hold q + 8. q covers the range of `bits` bits, is commonest near 0 and averages -0.25.
Fill random_codes(Noise noise, int bits);

/// Bf16 scales of either sign that give random_codes(bits) this rms. With `doubled`, each comes twice.
Fill random_scales(Noise noise, int bits, float rms, bool doubled);

/// `fill`, but zero in its first `bytes` bytes.
Fill with_zero_prefix(Fill fill, size_t bytes);

/// `fill` as a bf16 matrix with `cols` columns, of which the first `leading` come from `value` instead.
Fill with_leading_columns(Fill fill, size_t cols, size_t leading,
                          std::function<float(size_t row, size_t col)> value);

}  // namespace bellows::synthetic
