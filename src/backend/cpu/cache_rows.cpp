#include "backend/cpu/cache_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "base/numeric.h"

namespace bellows::cpu {
namespace {

constexpr long kLargestCode = 127;

/// Returns the scale.
float quantise(std::span<const float> values, int8_t* codes) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float scale = largest / kLargestCode;
  std::ranges::transform(values, codes, [&](float value) {
    const long code = scale > 0 ? std::lrint(value / scale) : 0;
    return static_cast<int8_t>(std::clamp(code, -kLargestCode, kLargestCode));  // a subnormal scale is coarse
  });
  return scale;
}

}  // namespace

RowFormat RowFormat::keys_and_values(const Context& context, const AttentionOp& op) {
  return {context, op.cache.format, 2 * op.shape.kv_heads, op.shape.head_dim};
}

RowFormat RowFormat::index_key(const Context& context, const AttentionOp& op) {
  return {context, CacheFormat::Native, 1, op.shape.index_dim};
}

RowFormat::RowFormat(const Context& context, CacheFormat format, int vectors, int dim)
    : element_(context.bf16_caches ? Element::Bf16 : Element::Fp32), vectors_(vectors), dim_(dim) {
  if (format == CacheFormat::Int8) element_ = Element::Int8;
}

size_t RowFormat::scale_offset(int vector) const {
  return static_cast<size_t>(vectors_) * dim_ + vector * sizeof(float);
}

void RowFormat::read(const std::byte* row, int vector, float* out) const {
  const int first = vector * dim_;
  switch (element_) {
    case Element::Fp32:
      std::copy_n(reinterpret_cast<const float*>(row) + first, dim_, out);
      return;
    case Element::Bf16: {
      const Bf16* cached = reinterpret_cast<const Bf16*>(row) + first;
      std::transform(cached, cached + dim_, out, [](Bf16 element) { return element.value(); });
      return;
    }
    case Element::Int8: {
      float scale = 0;
      std::memcpy(&scale, row + scale_offset(vector), sizeof scale);
      const int8_t* codes = reinterpret_cast<const int8_t*>(row) + first;
      std::transform(codes, codes + dim_, out,
                     [scale](int8_t code) { return static_cast<float>(code) * scale; });
      return;
    }
  }
}

void RowFormat::write(std::byte* row, int vector, const float* values) const {
  const int first = vector * dim_;
  switch (element_) {
    case Element::Fp32:
      std::copy_n(values, dim_, reinterpret_cast<float*>(row) + first);
      return;
    case Element::Bf16:
      std::transform(values, values + dim_, reinterpret_cast<Bf16*>(row) + first, Bf16::from);
      return;
    case Element::Int8: {
      const float scale = quantise({values, values + dim_}, reinterpret_cast<int8_t*>(row) + first);
      std::memcpy(row + scale_offset(vector), &scale, sizeof scale);
      return;
    }
  }
}

}  // namespace bellows::cpu
