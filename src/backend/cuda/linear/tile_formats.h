#pragma once

// The formats of panels as types, from which a kernel makes one loop for each.
//
// A record carries all that its weights need, in sets: a set is 16 bits for each row of a strip, in order of
// rows. Packed formats have a bf16 scale in each set. A block format has, in this order,
//
//   with one group to a span   a set for each group: its fp16 factor
//   otherwise                  a set for the factor, and one for the minimum factor if there are minima;
//                              a set for every two groups' multipliers, a byte each;
//                              a set for every two groups' minima, unless they share the multipliers' bytes
//
// So a span's factors are repeated in each of its records.

#include "backend/cuda/linear/layout.h"
#include "checkpoint/weight_format.h"

namespace bellows::cuda {

/// Whether a minimum is the high half of its multiplier's byte.
constexpr bool shares_bytes(WeightFormat format) { return format.has_minima() && format.bits == 2; }

/// What is added to a multiplier to make its byte. With minima, none is negative.
constexpr int multiplier_bias(WeightFormat format) { return format.has_minima() ? 0 : 128; }

constexpr int record_groups(WeightFormat format) {
  return record_slabs(format.bits) * kSlabColumns / format.group;
}

inline constexpr int kFactorSet = 0;
inline constexpr int kMinimumFactorSet = 1;

/// The sets that hold the bytes of a record's `group`.
constexpr int multiplier_set(WeightFormat format, int group) {
  return (format.has_minima() ? 2 : 1) + group / 2;
}
constexpr int minimum_set(WeightFormat format, int group) {
  return multiplier_set(format, shares_bytes(format) ? group : record_groups(format) + group);
}

constexpr int count_scale_sets(WeightFormat format) {
  if (format.group == 0) return 0;
  const int groups = record_groups(format);
  if (!format.has_multipliers()) return groups;
  return format.has_minima() ? minimum_set(format, groups) : multiplier_set(format, groups);
}

/// Packed, 8-bit or bf16 weights. Groups of one slab serve any panel, since Panel::scale_offset gives both
/// slabs the same scales if they share them.
template <int kCodeBits, int kGroupColumns = kSlabColumns>
struct PlainFormat {
  static constexpr int kBits = kCodeBits;
  static constexpr int kGroup = kGroupColumns;
  static constexpr bool kInBlocks = false;
  static constexpr bool kMinima = false;
  static constexpr bool kTable = false;
};

template <int kCodeBits, int kGroupColumns, int kSpan, Levels kLevels = Levels::Centred>
struct BlockFormat {
  static constexpr WeightFormat format() { return {kCodeBits, kGroupColumns, kSpan, kLevels}; }

  static constexpr int kBits = kCodeBits;
  static constexpr int kGroup = kGroupColumns;
  static constexpr bool kInBlocks = true;
  static constexpr bool kMinima = kLevels == Levels::Unsigned;
  static constexpr bool kTable = kLevels == Levels::Table;
};

using Q4_0 = BlockFormat<4, 32, 32>;
using Q5_0 = BlockFormat<5, 32, 32>;
using Q8_0 = BlockFormat<8, 32, 32>;
using Q2_K = BlockFormat<2, 16, 256, Levels::Unsigned>;
using Q3_K = BlockFormat<3, 16, 256>;
using Q4_K = BlockFormat<4, 32, 256, Levels::Unsigned>;
using Q5_K = BlockFormat<5, 32, 256, Levels::Unsigned>;
using Q6_K = BlockFormat<6, 16, 256>;
using IQ4_XS = BlockFormat<4, 32, 256, Levels::Table>;

/// The width of its codes and the number of its sets tell a panel's format.
constexpr int format_key(int bits, int scale_sets) { return bits * 8 + scale_sets; }

template <typename Format>
inline constexpr int kFormatKey = format_key(Format::kBits, count_scale_sets(Format::format()));

/// Calls `visit` with the format of a panel that is not in blocks.
template <typename Visitor>
[[gnu::always_inline]] constexpr void with_plain_format(const Panel& panel, Visitor visit) {
  switch (panel.bits) {
    case 2:
      return visit(PlainFormat<2>{});
    case 3:
      return visit(PlainFormat<3>{});
    case 4:
      return visit(PlainFormat<4>{});
    case 8:
      return visit(PlainFormat<8>{});
    default:
      return visit(PlainFormat<16>{});
  }
}

/// The same, but slabs that share their scales are one group.
template <typename Visitor>
[[gnu::always_inline]] constexpr void with_whole_groups(const Panel& panel, Visitor visit) {
  with_plain_format(panel, [&]<typename Format>(Format format) {
    if constexpr (record_slabs(Format::kBits) == 2) {
      if (panel.scale_sets == 1) return visit(PlainFormat<Format::kBits, 2 * kSlabColumns>{});
    }
    visit(format);
  });
}

/// Calls `visit` with the format of any panel. Kernels that never meet a block format are built without them,
/// since a kernel needs the registers of its hungriest loop.
template <bool kWithBlocks = true, typename Visitor>
[[gnu::always_inline]] constexpr void with_format(const Panel& panel, Visitor visit) {
  if constexpr (kWithBlocks) {
    switch (format_key(panel.bits, panel.scale_sets)) {
      case kFormatKey<Q4_0>:
        return visit(Q4_0{});
      case kFormatKey<Q5_0>:
        return visit(Q5_0{});
      case kFormatKey<Q8_0>:
        return visit(Q8_0{});
      case kFormatKey<Q2_K>:
        return visit(Q2_K{});
      case kFormatKey<Q3_K>:
        return visit(Q3_K{});
      case kFormatKey<Q4_K>:
        return visit(Q4_K{});
      case kFormatKey<Q5_K>:
        return visit(Q5_K{});
      case kFormatKey<Q6_K>:
        return visit(Q6_K{});
      case kFormatKey<IQ4_XS>:
        return visit(IQ4_XS{});
      default:
        break;
    }
  }
  with_plain_format(panel, visit);
}

}  // namespace bellows::cuda
