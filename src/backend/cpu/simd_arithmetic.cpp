#include <algorithm>

#include "backend/cpu/arithmetic.h"

// Highway compiles this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd_arithmetic.cpp"
#include <hwy/foreach_target.h>
// These must follow it.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bellows::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
using Floats = hn::Vec<decltype(kF32)>;
constexpr int kLanes = hn::MaxLanes(kF32);

// A tile is 3 by 4 vectors of sums, which with its operands fills AVX2's registers. Smaller tiles at the
// edges do the same operations on each element.
constexpr int kTileRows = 3;
constexpr int kTileColumns = 4;

// Masked access is slow, so it is kept for a partial vector, of `lanes` elements.

template <bool kPartial>
HWY_INLINE Floats load(const float* from, int lanes) {
  return kPartial ? hn::LoadN(kF32, from, lanes) : hn::LoadU(kF32, from);
}

template <bool kPartial>
HWY_INLINE void store(Floats values, float* to, int lanes) {
  if constexpr (kPartial) {
    hn::StoreN(values, kF32, to, lanes);
  } else {
    hn::StoreU(values, kF32, to);
  }
}

template <bool kPartial, int kRows, int kColumns>
HWY_INLINE void add_terms(const float* a, const float* b, ptrdiff_t width, int lanes,
                          Floats (&sums)[kRows][kColumns]) {
  for (int j = 0; j < kColumns; ++j) {
    const Floats right = load<kPartial>(b + j * width, lanes);
    for (int i = 0; i < kRows; ++i)
      sums[i][j] = hn::MulAdd(load<kPartial>(a + i * width, lanes), right, sums[i][j]);
  }
}

template <int kRows, int kColumns>
HWY_INLINE void dot_tile(const float* a, const float* b, int width, float* out, ptrdiff_t stride) {
  Floats sums[kRows][kColumns];
  for (auto& row : sums) {
    for (Floats& sum : row) sum = hn::Zero(kF32);
  }
  int first = 0;
  for (; first + kLanes <= width; first += kLanes)
    add_terms<false>(a + first, b + first, width, kLanes, sums);
  if (first < width) add_terms<true>(a + first, b + first, width, width - first, sums);
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) out[i * stride + j] = hn::ReduceSum(kF32, sums[i][j]);
  }
}

template <int kRows>
void dot_rows(const float* a, Rows b, float* out) {
  int j = 0;
  for (; j + kTileColumns <= b.count; j += kTileColumns) {
    dot_tile<kRows, kTileColumns>(a, b.row(j), b.width, out + j, b.count);
  }
  for (; j < b.count; ++j) dot_tile<kRows, 1>(a, b.row(j), b.width, out + j, b.count);
}

void dots(Rows a, Rows b, float* out) {
  const ptrdiff_t stride = b.count;
  int i = 0;
  for (; i + kTileRows <= a.count; i += kTileRows) dot_rows<kTileRows>(a.row(i), b, out + i * stride);
  for (; i < a.count; ++i) dot_rows<1>(a.row(i), b, out + i * stride);
}

template <int kRows, int kColumns, bool kPartial>
HWY_INLINE void product_tile(const float* weights, Rows b, ptrdiff_t first, float* out) {
  const ptrdiff_t stride = b.width;
  const auto lanes = static_cast<int>(std::min<ptrdiff_t>(kLanes, stride - first));
  Floats sums[kRows][kColumns];
  for (ptrdiff_t i = 0; i < kRows; ++i) {
    for (ptrdiff_t j = 0; j < kColumns; ++j)
      sums[i][j] = load<kPartial>(out + i * stride + first + j * kLanes, lanes);
  }
  for (int term = 0; term < b.count; ++term) {
    for (ptrdiff_t j = 0; j < kColumns; ++j) {
      const Floats right = load<kPartial>(b.row(term) + first + j * kLanes, lanes);
      for (ptrdiff_t i = 0; i < kRows; ++i) {
        sums[i][j] = hn::MulAdd(hn::Set(kF32, weights[i * b.count + term]), right, sums[i][j]);
      }
    }
  }
  for (ptrdiff_t i = 0; i < kRows; ++i) {
    for (ptrdiff_t j = 0; j < kColumns; ++j) {
      store<kPartial>(sums[i][j], out + i * stride + first + j * kLanes, lanes);
    }
  }
}

template <int kRows>
void product_rows(const float* weights, Rows b, float* out) {
  constexpr int kWide = kTileColumns * kLanes;
  int first = 0;
  for (; first + kWide <= b.width; first += kWide)
    product_tile<kRows, kTileColumns, false>(weights, b, first, out);
  for (; first < b.width; first += kLanes) product_tile<kRows, 1, true>(weights, b, first, out);
}

void add_product(Rows weights, Rows b, float* out) {
  const ptrdiff_t stride = b.width;
  int i = 0;
  for (; i + kTileRows <= weights.count; i += kTileRows)
    product_rows<kTileRows>(weights.row(i), b, out + i * stride);
  for (; i < weights.count; ++i) product_rows<1>(weights.row(i), b, out + i * stride);
}

HWY_INLINE Floats exp_of(Floats values, float scale, float shift) {
  const Floats x = hn::Add(hn::Mul(values, hn::Set(kF32, scale)), hn::Set(kF32, shift));
  // Highway's Exp is defined up to 104, and turns NaN into 0.
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF32, hn::Min(x, hn::Set(kF32, 100))));
}

float exponentials(float* values, size_t count, float scale, float shift) {
  Floats sum = hn::Zero(kF32);
  for (; count >= kLanes; count -= kLanes, values += kLanes) {
    const Floats results = exp_of(hn::LoadU(kF32, values), scale, shift);
    hn::StoreU(results, kF32, values);
    sum = hn::Add(sum, results);
  }
  if (count > 0) {
    const Floats results = exp_of(hn::LoadN(kF32, values, count), scale, shift);
    hn::StoreN(results, kF32, values, count);
    sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(kF32, count), results));
  }
  return hn::ReduceSum(kF32, sum);
}

float largest(const float* values, size_t count) {
  Floats best = hn::Set(kF32, values[0]);
  for (; count >= kLanes; count -= kLanes, values += kLanes) best = hn::Max(best, hn::LoadU(kF32, values));
  return hn::ReduceMax(kF32, hn::Max(best, hn::LoadNOr(best, kF32, values, count)));
}

}  // namespace
}  // namespace bellows::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bellows::cpu {
namespace {

HWY_EXPORT(dots);
HWY_EXPORT(add_product);
HWY_EXPORT(exponentials);
HWY_EXPORT(largest);

class SimdArithmetic final : public Arithmetic {
 public:
  void dots(Rows a, Rows b, float* out) const override { HWY_DYNAMIC_DISPATCH(dots)(a, b, out); }

  void add_product(Rows weights, Rows b, float* out) const override {
    HWY_DYNAMIC_DISPATCH(add_product)(weights, b, out);
  }

  float exp(std::span<float> values, float scale, float shift) const override {
    return HWY_DYNAMIC_DISPATCH(exponentials)(values.data(), values.size(), scale, shift);
  }

  [[nodiscard]] float largest(std::span<const float> values) const override {
    return HWY_DYNAMIC_DISPATCH(largest)(values.data(), values.size());
  }
};

}  // namespace

const Arithmetic& simd_arithmetic() {
  static const SimdArithmetic kArithmetic;
  return kArithmetic;
}

}  // namespace bellows::cpu
#endif
