#include "backend/cpu/panel_product.h"

#include <algorithm>
#include <bit>
#include <cstring>

// Highway compiles this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/panel_product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bellows::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int16_t> kI16;
using Floats = hn::Vec<decltype(kF32)>;
using Integers = hn::Vec<decltype(kI32)>;
using Words = hn::Vec<decltype(kU32)>;
using Pairs = hn::Vec<decltype(kI16)>;

constexpr size_t kLanes = hn::MaxLanes(kF32);
constexpr size_t kRowVectors = std::min<size_t>(4, kPanelRows / kLanes);  // summed at once for a lone row
constexpr int kTileRows = 6;  // by two vectors: 12 sums, which leaves AVX2 four registers

/// Makes the compiler finish a sum here, in a register. GCC otherwise regroups integer sums until they spill.
HWY_INLINE Integers settled(Integers sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

/// Returns how many values kept under 4 bits.
size_t round_block(const float* values, IntegerBlock& block) {
  // Magnitudes are compared as integers, among which NaN is the largest, so it reaches the scale.
  Integers largest = hn::BitCast(kI32, hn::Set(kF32, 1e-30F));
  for (size_t i = 0; i < kBlockColumns; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::LoadU(kF32, values + i))));
  }
  block.scale = std::bit_cast<float>(hn::ReduceMax(kI32, largest)) / 32767;

  const hn::Rebind<int16_t, decltype(kI32)> narrow;
  const Floats inverse = hn::Set(kF32, 1 / block.scale);
  Integers sum = hn::Zero(kI32);
  size_t coarse = 0;
  for (size_t i = 0; i < kBlockColumns; i += kLanes) {
    const Integers rounded = hn::NearestInt(hn::Mul(hn::LoadU(kF32, values + i), inverse));
    hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, &block.values[i]);
    sum = hn::Add(sum, rounded);
    coarse += hn::CountTrue(kI32, hn::Lt(hn::Abs(rounded), hn::Set(kI32, 16)));
  }
  block.sum = hn::ReduceSum(kI32, sum);
  return coarse;
}

void quantise(const float* values, IntegerBlock& block, IntegerBlock& remainder) {
  block.has_remainder = round_block(values, block) > kBlockColumns / 2;
  if (!block.has_remainder) return;
  FloatBlock lost;
  for (size_t i = 0; i < lost.size(); ++i)
    lost[i] = values[i] - block.scale * static_cast<float>(block.values[i]);
  round_block(lost.data(), remainder);
}

// A step multiplies one line of weights by 32 bits of a row's activations: one float, or a pair of integers.

struct FloatSteps {
  using Block = FloatBlock;
  using Sum = Floats;
  static constexpr int kSteps = kBlockColumns;

  static HWY_INLINE Floats activation(const Block& block, int step) { return hn::Set(kF32, block[step]); }

  static HWY_INLINE Sum multiply_add(Words weights, Floats activation, Sum sum) {
    return hn::MulAdd(hn::BitCast(kF32, weights), activation, sum);
  }

  static HWY_INLINE void add_block(Sum sum, const Block& /*block*/, size_t lane, Lanes<float>& totals) {
    hn::StoreU(hn::Add(sum, hn::LoadU(kF32, &totals[lane])), kF32, &totals[lane]);
  }
};

struct IntegerSteps {
  using Block = IntegerBlock;
  using Sum = Integers;
  static constexpr int kSteps = kBlockColumns / 2;

  static HWY_INLINE Pairs activation(const Block& block, int step) {
    int32_t pair = 0;
    std::memcpy(&pair, &block.values[2 * static_cast<size_t>(step)], sizeof pair);
    return hn::BitCast(kI16, hn::Set(kI32, pair));
  }

  static HWY_INLINE Sum multiply_add(Words weights, Pairs activation, Sum sum) {
    Sum other = hn::Zero(kI32);
    sum = hn::ReorderWidenMulAccumulate(kI32, hn::BitCast(kI16, weights), activation, sum, other);
    return settled(hn::RearrangeToOddPlusEven(sum, other));
  }

  HWY_INLINE void add_block(Sum sum, const Block& block, size_t lane, Lanes<float>& totals) const {
    const Floats scale = hn::Mul(hn::Load(kF32, &scales[lane]), hn::Set(kF32, block.scale));
    hn::StoreU(hn::MulAdd(hn::ConvertTo(kF32, sum), scale, hn::LoadU(kF32, &totals[lane])), kF32,
               &totals[lane]);
  }

  HWY_ALIGN Lanes<float> scales;  // of the weights in this block
};

/// Multiplies a block of unpacked weights by kRows rows at a time, and the rest by fewer.
template <typename Steps, int kRows = kTileRows>
void multiply_tiles(const Steps& steps, const Line* weights, const typename Steps::Block* input, int rows,
                    Lanes<float>* totals) {
  for (; rows >= kRows; rows -= kRows, input += kRows, totals += kRows) {
    for (size_t lane = 0; lane < kPanelRows; lane += 2 * kLanes) {
      typename Steps::Sum left[kRows];
      typename Steps::Sum right[kRows];
      for (int row = 0; row < kRows; ++row)
        left[row] = right[row] = hn::Zero(hn::DFromV<typename Steps::Sum>());
#pragma GCC unroll 1
      for (int step = 0; step < Steps::kSteps; ++step) {
        const Words left_weights = hn::Load(kU32, &weights[step][lane]);
        const Words right_weights = hn::Load(kU32, &weights[step][lane + kLanes]);
        for (int row = 0; row < kRows; ++row) {
          const auto activation = Steps::activation(input[row], step);
          left[row] = Steps::multiply_add(left_weights, activation, left[row]);
          right[row] = Steps::multiply_add(right_weights, activation, right[row]);
        }
      }
      for (int row = 0; row < kRows; ++row) {
        steps.add_block(left[row], input[row], lane, totals[row]);
        steps.add_block(right[row], input[row], lane + kLanes, totals[row]);
      }
    }
  }
  if constexpr (kRows > 1) multiply_tiles<Steps, kRows - 1>(steps, weights, input, rows, totals);
}

/// Asks for the weights that follow a little later. The processor's own prefetcher stops at each small page.
HWY_INLINE void prefetch_ahead(const Line* lines, int count) {
  constexpr size_t kAhead = 2048;
  constexpr size_t kCacheLine = 64;
  for (size_t offset = 0; offset < count * sizeof(Line); offset += kCacheLine) {
    hwy::Prefetch(reinterpret_cast<const std::byte*>(lines) + kAhead + offset);
  }
}

// bf16 weights.

HWY_INLINE Words even_column(Words pairs) { return hn::ShiftLeft<16>(pairs); }
HWY_INLINE Words odd_column(Words pairs) { return hn::And(pairs, hn::Set(kU32, 0xffff0000U)); }

void multiply_bf16_row(const Line* lines, const FloatBlock& input, Lanes<float>& totals) {
  for (size_t first = 0; first < kPanelRows; first += kRowVectors * kLanes) {
    Floats sums[kRowVectors];
    for (Floats& sum : sums) sum = hn::Zero(kF32);
    for (int column = 0; column < kBlockColumns; column += 2) {
      const Line& line = lines[column / 2];
      prefetch_ahead(&line, 1);
      for (size_t i = 0; i < kRowVectors; ++i) {
        const Words pairs = hn::Load(kU32, &line[first + i * kLanes]);
        sums[i] =
            FloatSteps::multiply_add(even_column(pairs), FloatSteps::activation(input, column), sums[i]);
        sums[i] =
            FloatSteps::multiply_add(odd_column(pairs), FloatSteps::activation(input, column + 1), sums[i]);
      }
    }
    for (size_t i = 0; i < kRowVectors; ++i)
      FloatSteps::add_block(sums[i], input, first + i * kLanes, totals);
  }
}

void unpack_bf16(const Line* lines, Line* weights) {
  for (int pair = 0; pair < kBlockColumns / 2; ++pair, weights += 2) {
    prefetch_ahead(&lines[pair], 1);
    for (size_t lane = 0; lane < kPanelRows; lane += kLanes) {
      const Words pairs = hn::Load(kU32, &lines[pair][lane]);
      hn::Store(even_column(pairs), kU32, &weights[0][lane]);
      hn::Store(odd_column(pairs), kU32, &weights[1][lane]);
    }
  }
}

void multiply_bf16(const Panel& panel, const InputBatch& input, Lanes<float>* totals) {
  HWY_ALIGN Line weights[FloatSteps::kSteps];
  const FloatBlock* floats = input.floats;
  for (int block = 0; block < panel.blocks; ++block, floats += input.rows) {
    if (input.rows == 1) {
      multiply_bf16_row(panel.lines(block), *floats, *totals);
    } else {
      unpack_bf16(panel.lines(block), weights);
      multiply_tiles(FloatSteps(), weights, floats, input.rows, totals);
    }
  }
}

// Integer weights.

HWY_INLINE Pairs bits_at(const Line& line, size_t lane, int shift, int mask) {
  const hn::RebindToUnsigned<decltype(kI16)> halves;
  const auto shifted = hn::ShiftRightSame(hn::BitCast(halves, hn::Load(kU32, &line[lane])), shift);
  return hn::And(hn::BitCast(kI16, shifted), hn::Set(kI16, static_cast<int16_t>(mask)));
}

/// `pair` must be a constant once loops are unrolled.
template <int kBits>
HWY_INLINE Pairs codes_at(const Line* run, int pair, size_t lane) {
  if (scattered(kBits, pair)) {
    return hn::Or3(bits_at(run[0], lane, 15, 1), bits_at(run[1], lane, 14, 2), bits_at(run[2], lane, 13, 4));
  }
  const CodePlace place = code_place(kBits, pair);
  return bits_at(run[place.line], lane, place.shift, place.shift + kBits == 16 ? -1 : (1 << kBits) - 1);
}

/// A lone row takes the codes straight from memory, offset and all.
template <int kBits>
void multiply_code_row(const IntegerSteps& steps, const Line* lines, const IntegerBlock& input,
                       Lanes<float>& totals) {
  for (size_t first = 0; first < kPanelRows; first += kRowVectors * kLanes) {
    Integers sums[kRowVectors];
    for (Integers& sum : sums) sum = hn::Neg(hn::ShiftLeft<kBits - 1>(hn::Set(kI32, input.sum)));
#pragma GCC unroll 1
    for (int run = 0; run < kBlockRuns; ++run) {
      const Line* run_lines = lines + static_cast<ptrdiff_t>(run) * kBits;
      prefetch_ahead(run_lines, kBits);
#pragma GCC unroll 16
      for (int pair = 0; pair < kRunPairs; ++pair) {
        const Pairs activation = IntegerSteps::activation(input, run * kRunPairs + pair);
        for (size_t i = 0; i < kRowVectors; ++i) {
          // Too few sums are in flight here to hide the latency of a fused multiply-add.
          const Pairs codes = codes_at<kBits>(run_lines, pair, first + i * kLanes);
          sums[i] = settled(hn::Add(sums[i], hn::WidenMulPairwiseAdd(kI32, codes, activation)));
        }
      }
    }
    for (size_t i = 0; i < kRowVectors; ++i) steps.add_block(sums[i], input, first + i * kLanes, totals);
  }
}

template <int kBits>
void unpack_codes(const Line* lines, Line* weights) {
  const Pairs offset = hn::Set(kI16, int16_t{1 << (kBits - 1)});
  for (int run = 0; run < kBlockRuns; ++run, lines += kBits, weights += kRunPairs) {
    prefetch_ahead(lines, kBits);
#pragma GCC unroll 1
    for (size_t lane = 0; lane < kPanelRows; lane += kLanes) {
#pragma GCC unroll 16
      for (int pair = 0; pair < kRunPairs; ++pair) {
        const Pairs codes = hn::Sub(codes_at<kBits>(lines, pair, lane), offset);
        hn::Store(hn::BitCast(kU32, codes), kU32, &weights[pair][lane]);
      }
    }
  }
}

HWY_INLINE void widen_scales(const Lanes<Bf16>& scales, Lanes<float>& out) {
  const hn::Rebind<uint16_t, decltype(kU32)> narrow;
  for (size_t lane = 0; lane < kPanelRows; lane += kLanes) {
    const Words bits = hn::PromoteTo(kU32, hn::Load(narrow, &scales[lane].bits));
    hn::Store(hn::BitCast(kF32, hn::ShiftLeft<16>(bits)), kF32, &out[lane]);
  }
}

template <int kBits>
void multiply_codes(const Panel& panel, const InputBatch& input, Lanes<float>* totals) {
  HWY_ALIGN Line weights[IntegerSteps::kSteps];
  IntegerSteps steps;
  if (kBits == 8) steps.scales = panel.row_scales();
  const IntegerBlock* integers = input.integers;
  const IntegerBlock* remainders = input.remainders;
  for (int block = 0; block < panel.blocks; ++block, integers += input.rows, remainders += input.rows) {
    if (kBits < 8)
      widen_scales(panel.group_scales()[block * kBlockColumns / panel.format.group], steps.scales);
    const Line* lines = panel.lines(block);
    if (input.rows == 1) {
      multiply_code_row<kBits>(steps, lines, *integers, *totals);
    } else {
      unpack_codes<kBits>(lines, weights);
      multiply_tiles(steps, weights, integers, input.rows, totals);
    }
    for (int row = 0; row < input.rows; ++row) {
      if (integers[row].has_remainder) multiply_code_row<kBits>(steps, lines, remainders[row], totals[row]);
    }
  }
}

void multiply_panel(const Panel& panel, const InputBatch& input, Lanes<float>* sums) {
  switch (panel.format.bits) {
    case 2:
      return multiply_codes<2>(panel, input, sums);
    case 3:
      return multiply_codes<3>(panel, input, sums);
    case 4:
      return multiply_codes<4>(panel, input, sums);
    case 8:
      return multiply_codes<8>(panel, input, sums);
    default:
      return multiply_bf16(panel, input, sums);
  }
}

}  // namespace
}  // namespace bellows::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bellows::cpu {

HWY_EXPORT(quantise);
HWY_EXPORT(multiply_panel);

void quantise(const float* values, IntegerBlock& block, IntegerBlock& remainder) {
  HWY_DYNAMIC_DISPATCH(quantise)(values, block, remainder);
}

void multiply_panel(const Panel& panel, const InputBatch& input, Lanes<float>* sums) {
  HWY_DYNAMIC_DISPATCH(multiply_panel)(panel, input, sums);
}

}  // namespace bellows::cpu
#endif
