#pragma once

// What scoring the far blocks leaves for choosing among them.

#include <cstddef>
#include <cstdint>
#include <utility>

#include "arch/shapes.h"
#include "base/numeric.h"

namespace bellows::cuda {

inline constexpr int kTileBlocks = 32;                  // scored by a warp at a time
inline constexpr int kStrideQuantum = 4 * kTileBlocks;  // so that rows of groups are aligned to 16 bytes

/// The ordered_bits of the scores of a slice of the step's rows. A block that is not open to a row scores 0.
struct Scores {
  uint32_t* blocks = nullptr;  // [rows, stride]
  uint32_t* groups = nullptr;  // [rows, group_stride()]: the largest of each 2^group_shift
  int stride = 0;
  int group_shift = 2;
  int first_row = 0;
  int rows = 0;

  [[nodiscard]] constexpr int group_size() const { return 1 << group_shift; }
  [[nodiscard]] constexpr int group_stride() const { return stride >> group_shift; }

  [[nodiscard]] constexpr uint32_t* blocks_of(int row) const {
    return blocks + static_cast<ptrdiff_t>(row - first_row) * stride;
  }
  [[nodiscard]] constexpr uint32_t* groups_of(int row) const {
    return groups + static_cast<ptrdiff_t>(row - first_row) * group_stride();
  }

  /// Shortens the rows to `far` blocks, and returns how many of them then fit in the same memory.
  int narrow_to(int far) {
    const int planned_stride = std::exchange(stride, round_up(far, kStrideQuantum));
    return static_cast<int>(int64_t{rows} * planned_stride / stride);
  }
};

/// The shared memory of choose_kernel: a TopK, the chosen groups, and the values being selected among.
struct ChoiceLayout {
  static constexpr size_t kTopKBytes = 4160;

  int groups = 0;
  int values = 0;

  constexpr ChoiceLayout(const AttentionShape& shape, const Scores& scores) {
    const int all_groups = scores.group_stride();
    groups = all_groups < shape.top_blocks ? all_groups : round_up(shape.top_blocks, 4);
    values = all_groups < groups * scores.group_size() ? groups * scores.group_size() : all_groups;
  }

  [[nodiscard]] size_t bytes() const { return kTopKBytes + sizeof(uint32_t) * (groups + values); }
};
}  // namespace bellows::cuda
