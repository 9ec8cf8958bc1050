#pragma once

// How the pieces of a product for reply rows become its output.
//
// Siblings meet in slots whose words have all bits set while they are empty. No sum has those bits, because
// arithmetic makes only one NaN. So the data is its own signal: a writer just stores, and an adder reads
// until all is there and then empties the slots again. Fences and counters would cost two more trips to the
// L2 cache.

#include "backend/cuda/linear/placement.h"
#include "backend/cuda/linear/results.cuh"
#include "backend/cuda/linear/split_norm.cuh"
#include "backend/cuda/linear/work_plan.h"

namespace bellows::cuda {

// Stores that other multiprocessors may read with load_fresh while they happen.

__device__ __forceinline__ void publish(float* global, float4 value) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(global), "f"(value.x), "f"(value.y),
               "f"(value.z), "f"(value.w)
               : "memory");
}

__device__ __forceinline__ void publish(float* global, float2 value) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1,%2};" ::"l"(global), "f"(value.x), "f"(value.y)
               : "memory");
}

struct ReplyOut {
  ProductOut out;
  float* slots;  // [slot, kGroups * kGroupRows, kPanelRows]: known strides save the adders' arithmetic
  int rows;
  SplitNorm norm;
};

template <int kGroups>
inline constexpr int kSlotFloats = kGroups * kGroupRows * kPanelRows;

/// Writes a lane's sums, which are for 2 kTiles rows of the panel from `panel_row` on.
template <int kGroups, int kTiles>
__device__ __forceinline__ void write_piece(const ReplyOut& to, const Piece& piece, int panel_row, int lane,
                                            const float (&sums)[kGroups][kTiles][4]) {
  const int vector_row = panel_row / 4 * 4;
  if (vector_row >= piece.panel.rows) return;
  const int first_row = computed_here(lane % 4 * 2);
  float* out = piece.direct()
                   ? result_address<float>(to.out, piece.panel, panel_row, first_row)
                   : to.slots + (piece.slot * kSlotFloats<kGroups> + first_row * kPanelRows + panel_row);
  const int stride = piece.direct() ? to.out.stride : kPanelRows;
  const float4 scales = row_scales(piece.panel, vector_row);
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int row = i / 2 * kGroupRows + i % 2;
    const float4 values = scales * lane_sums(sums[i / 2][0], sums[i / 2][kTiles - 1], i % 2);
    if (first_row + row >= to.rows) continue;
    if constexpr (kTiles == 2) {
      publish(out + row * stride, values);
    } else {
      publish(out + row * stride,
              panel_row == vector_row ? float2{values.x, values.y} : float2{values.z, values.w});
    }
  }
}

/// Waits for the vectors at address(i), for each i that is present(i), and empties their places. Others are
/// zero.
template <int kCount, typename Present, typename Address>
__device__ __forceinline__ void take_sums(float4 (&sums)[kCount], Present present, Address address) {
  constexpr uint32_t kEmpty = 0xffffffffU;
  uint4 words[kCount];
  for (uint32_t largest = kEmpty; largest == kEmpty;) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = present(i) ? load_fresh(address(i)) : uint4{};
    largest = 0;
    for (const uint4 word : words) largest = max(max(largest, max(word.x, word.y)), max(word.z, word.w));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (present(i)) store(address(i), uint4{kEmpty, kEmpty, kEmpty, kEmpty});
    sums[i] = {__uint_as_float(words[i].x), __uint_as_float(words[i].y), __uint_as_float(words[i].z),
               __uint_as_float(words[i].w)};
  }
}

/// Adds up this block's share of the rows of a piece's siblings, which form two runs: a gate's and its
/// partner's, or else just two halves. A warp takes half a panel of kRows rows at a time, and loads kBatch
/// siblings of each run at once.
template <int kGroups, int kRows, int kBatch, bool kTakesNorm>
__device__ __forceinline__ void add_siblings(const ReplyOut& to, const Piece& piece, int warp, int warps,
                                             int lane) {
  const int panel_row = warp % 2 * (kPanelRows / 2) + 4 * lane;
  if (panel_row >= piece.panel.rows) return;
  const int counts[2] = {piece.first_run, piece.siblings - piece.first_run};
  const int row_step = warps / 2 * piece.adders;
#pragma unroll 1
  for (int first_row = warp / 2 * piece.adders + piece.adder; first_row < to.rows;
       first_row += kRows * row_step) {
    NormShare<kRows> norm(to.norm, kTakesNorm, piece.panel.column + panel_row);
    const auto fetch_norm = [&] {
      norm.fetch(piece.gated, [&](int i) { return min(first_row + i * row_step, to.rows - 1); });
    };
    // Few rows leave the registers to fetch it during the wait for the siblings.
    if constexpr (kGroups <= 2) fetch_norm();
    float4 totals[2 * kRows] = {};  // [row, run]
#pragma unroll 1
    for (int first = 0; first < max(counts[0], counts[1]); first += kBatch) {
      float* slots =
          to.slots + ((piece.first_slot + first) * kSlotFloats<kGroups> + first_row * kPanelRows + panel_row);
      float4 sums[2 * kRows * kBatch];
      take_sums(
          sums,
          [&](int i) {
            return i % kBatch < counts[i / kBatch % 2] - first &&
                   first_row + i / (2 * kBatch) * row_step < to.rows;
          },
          [&](int i) {
            float* run = slots + (i / kBatch % 2 * counts[0] * kSlotFloats<kGroups> +
                                  i / (2 * kBatch) * row_step * kPanelRows);
            return run + i % kBatch * kSlotFloats<kGroups>;
          });
#pragma unroll
      for (int i = 0; i < 2 * kRows * kBatch; ++i) totals[i / kBatch] = totals[i / kBatch] + sums[i];
    }
    if constexpr (kGroups > 2) fetch_norm();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + i * row_step;
      if (row >= to.rows) break;
      if (piece.gated) {
        const float scale = norm.scale(i);
        store_bf16(result_address<Bf16>(to.out, piece.panel, panel_row, row),
                   silu(scale * totals[2 * i]) * (scale * totals[2 * i + 1]));
      } else {
        const float4 total = totals[2 * i] + totals[2 * i + 1];
        write_floats(result_address<float>(to.out, piece.panel, panel_row, row), piece.panel, panel_row,
                     total);
        norm.write(i, row, total);
      }
    }
  }
}

}  // namespace bellows::cuda
