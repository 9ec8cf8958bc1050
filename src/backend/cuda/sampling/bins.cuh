#pragma once

// Two ways to cut a range of keys into the bins of a histogram, in the order of the ranking.

#include "backend/cuda/sampling/rank_key.cuh"

namespace bellows::cuda::sampling {

inline constexpr int kBinBits = 12;
inline constexpr int kBins = 1 << kBinBits;

/// Both ends belong to it. Its bins have equally many keys, so that narrowing always ends.
struct Range {
  Key first = kNoKey;
  Key last = 0;

  [[nodiscard]] __device__ int bin_shift() const {
    return max(64 - kBinBits - __clzll(static_cast<long long>(last - first)), 0);
  }
  [[nodiscard]] __device__ Range bin(int index) const {
    const Key keys = Key{1} << bin_shift();
    return {first + index * keys, earlier(last, first + (index + 1) * keys - 1)};
  }
  __device__ bool operator==(const Range& other) const { return first == other.first && last == other.last; }
};

/// Bins of equal width in the logit. Most floats are close to zero, so a Range that spans it has nearly all
/// its tokens in a few bins, whose atomic additions collide. The width is a power of two, so edges are exact.
class Grades {
 public:
  Grades() = default;

  __device__ explicit Grades(const Range& range) {
    constexpr uint32_t kExponentBits = 0x7f800000U;
    const float highest = logit_of(range.first);
    const float least_width = (highest - logit_of(range.last)) * (1.0F / (kBins - 2));
    const float width = 2 * __uint_as_float(__float_as_uint(least_width) & kExponentBits);
    if (!isfinite(width) || fabsf(highest) >= width * (kWhole / 4)) return;
    width_ = width;
    scale_ = 1 / width;
    top_ = raised_floor(highest);
  }

  /// False if the width is not a normal float, or is too small for the size of the logits.
  [[nodiscard]] __device__ bool exact() const { return width_ > 0; }

  [[nodiscard]] __device__ int bin(float logit) const {
    return __float_as_int(top_) - __float_as_int(raised_floor(logit));
  }

  [[nodiscard]] __device__ Range keys(int bin, const Range& within) const {
    const float steps = top_ - kWhole - static_cast<float>(bin);
    return {max(within.first, make_key((steps + 1) * width_, kLastToken) + 1),
            earlier(within.last, make_key(steps * width_, kLastToken))};
  }

 private:
  /// The floats around it are consecutive integers.
  static constexpr float kWhole = 0x1.8p23F;

  [[nodiscard]] __device__ float raised_floor(float logit) const { return __fmaf_rd(logit, scale_, kWhole); }

  float width_ = 0;
  float scale_ = 0;
  float top_ = 0;
};

}  // namespace bellows::cuda::sampling
