#pragma once

#include "backend/cuda/float4.cuh"
#include "backend/cuda/linear/products.h"

namespace bellows::cuda {

/// A lane's part in a SplitNorm, for four columns of kRows rows. Whole warps call each function, which does
/// nothing if there is no norm.
template <int kRows>
class NormShare {
 public:
  __device__ __forceinline__ NormShare(const SplitNorm& norm, bool possible, int column)
      : norm_(norm), present_(possible && norm.squares != nullptr), column_(column) {}

  /// Loads what the rows row_at(i) need. It bypasses the L1 cache, since it is another warp that has waited
  /// for the predecessor.
  template <typename RowAt>
  __device__ __forceinline__ void fetch(bool gated, RowAt row_at) {
    if (!present_) return;
    if (gated) {
      static_assert(SplitNorm::kMostParts == 2 * kWarp);
      const int parts = norm_.op.out.width / SplitNorm::kColumns;
      const int lane = static_cast<int>(threadIdx.x % kWarp);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float* squares = norm_.squares + row_at(i) * SplitNorm::kMostParts + lane;
        values_[i].x = lane < parts ? __ldcg(squares) : 0;
        values_[i].y = kWarp + lane < parts ? __ldcg(squares + kWarp) : 0;
      }
    } else {
      gain_ = load<float4>(norm_.op.gain + column_);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        values_[i] = __ldcg(reinterpret_cast<const float4*>(norm_.op.input.row(row_at(i)) + column_));
      }
    }
  }

  /// The first half, from the plain product's result for the ith row.
  __device__ __forceinline__ void write(int i, int row, float4 addend) const {
    if (!present_) return;
    const float4 sum = values_[i] + addend;
    store_bf16(norm_.op.out.row<Bf16>(row) + column_, sum * gain_);
    const float squares = warp_sum(dot(sum, sum));
    if (column_ % SplitNorm::kColumns == 0) {
      norm_.squares[row * SplitNorm::kMostParts + column_ / SplitNorm::kColumns] = squares;
    }
  }

  /// The second half: the factor that the gated product's sums for the ith row lack.
  [[nodiscard]] __device__ __forceinline__ float scale(int i) const {
    if (!present_) return 1;
    const float share = __fdividef(1.0F, static_cast<float>(norm_.op.out.width));
    return rsqrtf(fmaf(warp_sum(values_[i].x + values_[i].y), share, norm_.op.eps));
  }

 private:
  const SplitNorm& norm_;
  bool present_;
  int column_;
  float4 values_[kRows] = {};  // of the norm's input, or else two sums of squares
  float4 gain_{};
};

}  // namespace bellows::cuda
