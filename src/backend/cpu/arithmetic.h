#pragma once

#include <cstddef>
#include <span>

namespace bellows::cpu {

/// A row-major matrix [count, width] without gaps.
struct Rows {
  const float* data = nullptr;
  int count = 0;
  int width = 0;

  [[nodiscard]] const float* row(int index) const { return data + static_cast<ptrdiff_t>(index) * width; }
};

/// The fp32 primitives in which the exact and the fast backend differ. Every op but the matrix product is
/// written once, over these. An element's bits never depend on the other elements of a call.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  /// out [a.count, b.count] = a b^T
  virtual void dots(Rows a, Rows b, float* out) const = 0;
  /// out [weights.count, b.width] += weights b
  virtual void add_product(Rows weights, Rows b, float* out) const = 0;
  /// values = exp(scale values + shift). Returns their sum.
  virtual float exp(std::span<float> values, float scale, float shift) const = 0;
  [[nodiscard]] virtual float largest(std::span<const float> values) const = 0;

  [[nodiscard]] float dot(std::span<const float> a, const float* b) const;
  /// out = gain * x / sqrt(mean(x^2) + eps). `gain` may be null, and `out` may be `x`.
  void rms_norm(std::span<const float> x, const float* gain, float eps, float* out) const;
  /// values *= sigmoid(gates). The two may be the same, which makes it SiLU.
  void gate(std::span<float> values, const float* gates) const;
};

const Arithmetic& plain_arithmetic();
const Arithmetic& simd_arithmetic();

float sigmoid(float x);

}  // namespace bellows::cpu
