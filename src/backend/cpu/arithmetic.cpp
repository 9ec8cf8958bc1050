#include "backend/cpu/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace bellows::cpu {
namespace {

/// Sixteen running sums, which the compiler keeps in vector registers. They are emptied into a double every
/// few hundred terms, so the error does not grow with the length.
float plain_dot(const float* a, const float* b, int width) {
  constexpr int kSums = 16;
  constexpr int kRun = 512;
  double total = 0;
  int index = 0;
  while (index + kSums <= width) {
    std::array<float, kSums> sums{};
    for (const int end = std::min(index + kRun, width); index + kSums <= end; index += kSums) {
      for (int lane = 0; lane < kSums; ++lane) sums[lane] += a[index + lane] * b[index + lane];
    }
    for (int lane = 0; lane < 4; ++lane) sums[lane] += sums[lane + 4] + (sums[lane + 8] + sums[lane + 12]);
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; index < width; ++index) total += a[index] * b[index];
  return static_cast<float>(total);
}

class PlainArithmetic final : public Arithmetic {
 public:
  void dots(Rows a, Rows b, float* out) const override {
    for (int i = 0; i < a.count; ++i) {
      for (int j = 0; j < b.count; ++j) *out++ = plain_dot(a.row(i), b.row(j), a.width);
    }
  }

  void add_product(Rows weights, Rows b, float* out) const override {
    for (int i = 0; i < weights.count; ++i, out += b.width) {
      for (int j = 0; j < b.count; ++j) {
        const float weight = weights.row(i)[j];
        const float* row = b.row(j);
        for (int column = 0; column < b.width; ++column) out[column] += weight * row[column];
      }
    }
  }

  float exp(std::span<float> values, float scale, float shift) const override {
    double sum = 0;
    for (float& value : values) {
      value = std::exp(scale * value + shift);
      sum += value;
    }
    return static_cast<float>(sum);
  }

  [[nodiscard]] float largest(std::span<const float> values) const override {
    return std::ranges::max(values);
  }
};

}  // namespace

float Arithmetic::dot(std::span<const float> a, const float* b) const {
  const auto width = static_cast<int>(a.size());
  float result = 0;
  dots({a.data(), 1, width}, {b, 1, width}, &result);
  return result;
}

void Arithmetic::rms_norm(std::span<const float> x, const float* gain, float eps, float* out) const {
  const float scale = 1 / std::sqrt(dot(x, x.data()) / static_cast<float>(x.size()) + eps);
  for (size_t i = 0; i < x.size(); ++i) out[i] = x[i] * scale * (gain != nullptr ? gain[i] : 1);
}

void Arithmetic::gate(std::span<float> values, const float* gates) const {
  std::array<float, 256> odds;
  for (size_t first = 0; first < values.size(); first += odds.size()) {
    const size_t count = std::min(odds.size(), values.size() - first);
    std::copy_n(gates + first, count, odds.begin());
    exp({odds.data(), count}, -1, 0);
    for (size_t i = 0; i < count; ++i) values[first + i] /= 1 + odds[i];
  }
}

const Arithmetic& plain_arithmetic() {
  static const PlainArithmetic kArithmetic;
  return kArithmetic;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace bellows::cpu
