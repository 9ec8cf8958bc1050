#pragma once

#include <cstddef>
#include <cstdint>

namespace bellows {

/// How a matrix is held once loaded.
///
///   bits 2, 3, 4   weight = q * scale, q in -2^(bits-1) .. 2^(bits-1) - 1, a bf16 scale per `group` columns
///   bits 8         weight = q * scale, q in -127 .. 127, an fp32 scale per row
///   bits 16        bf16
struct WeightFormat {
  int bits = 16;
  int group = 0;  // 64 or 128 when packed, else 0

  [[nodiscard]] constexpr bool packed() const { return bits <= 4; }

  /// Codes and scales at their true width, without any backend's padding.
  [[nodiscard]] constexpr size_t bytes(int64_t rows, int64_t cols) const {
    int64_t row_bytes = cols * bits / 8;
    if (packed()) row_bytes += cols / group * 2;
    if (bits == 8) row_bytes += 4;
    return static_cast<size_t>(rows * row_bytes);
  }

  friend constexpr bool operator==(WeightFormat, WeightFormat) = default;
};

}  // namespace bellows
