#pragma once

// Host arrays for op tests: seeded inputs, and the comparison of results.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/stored_matrix.h"

namespace bellows::test {

/// A row-major array [rows, width] in host memory.
struct Values {
  int rows = 0;
  int width = 0;
  std::vector<float> data;

  static Values filled(int rows, int width, float value);

  [[nodiscard]] float& at(int row, int column) { return data[static_cast<size_t>(row) * width + column]; }
  [[nodiscard]] float at(int row, int column) const {
    return data[static_cast<size_t>(row) * width + column];
  }
  [[nodiscard]] std::span<const float> row(int index) const {
    return std::span(data).subspan(static_cast<size_t>(index) * width, width);
  }

  [[nodiscard]] Values slice(int first_row, int count) const;
  [[nodiscard]] Values columns(int first_column, int count) const;
  /// The same numbers in rows of another width, such as one head to a row.
  [[nodiscard]] Values reshaped(int new_width) const;
  /// Rounded to bf16, so that every backend's operands and caches hold the same numbers.
  [[nodiscard]] Values rounded() const;
  /// Adds rows at the end. An empty array takes their width.
  void append(const Values& more);
};

/// Roughly normal numbers, within 3.5 deviations of the mean.
Values random_values(int rows, int width, uint64_t seed, float deviation = 1, float mean = 0);

inline constexpr WeightFormat kEveryFormat[] = {{2, 64}, {2, 128}, {3, 64}, {3, 128},
                                                {4, 64}, {4, 128}, {8, 0},  {16, 0}};

/// Such as "w3g128", "int8" or "bf16".
std::string label(WeightFormat format);

/// Maps inputs of rms 1 to outputs of rms about 1. Every code occurs, and half of the scales are negative.
/// The weights are computed as they are read, so a matrix of any size takes no memory.
StoredMatrix random_matrix(WeightFormat format, int rows, int cols, uint64_t seed);

/// An element may be off by `relative` times its expected value plus `of_row` times the rms of its expected
/// row. The rms of all such errors, each over its row's rms, may be `overall`.
struct Tolerance {
  double relative = 0;
  double of_row = 0;
  double overall = 0;
};

/// fp32 throughout, summed in another order.
inline constexpr Tolerance kFloat32{.relative = 2e-5, .of_row = 5e-5, .overall = 1e-5};
/// One sum over exact weights, whose terms keep about 15 bits.
inline constexpr Tolerance kFineSum{.relative = 2e-5, .of_row = 6e-4, .overall = 1e-4};
/// fp32 arithmetic whose result is rounded to bf16.
inline constexpr Tolerance kBf16Result{.relative = 4e-3, .of_row = 2e-4, .overall = 4e-3};
/// One sum whose terms are rounded to bf16, and perhaps its result.
inline constexpr Tolerance kBf16Sum{.relative = 4e-3, .of_row = 1.5e-2, .overall = 4e-3};
/// Several such sums, with nonlinear steps between them.
inline constexpr Tolerance kBf16Chain{.relative = 2e-2, .of_row = 6e-2, .overall = 1e-2};

/// Describes the worst element if the tolerance is broken, and is empty if not. NaN matches nothing.
std::string find_mismatch(const Values& actual, const Values& expected, const Tolerance& tolerance);

/// Describes the first element whose bits differ or that is NaN, and is empty if there is none.
std::string find_different_bits(const Values& actual, const Values& expected);

}  // namespace bellows::test
