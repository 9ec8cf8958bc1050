#pragma once

// What the delta rule's kernels hand to each other.

#include <type_traits>

#include "backend/ops/delta_rule.h"
#include "base/numeric.h"

namespace bellows::cuda::delta {

inline constexpr int kMaxDecayRank = 128;

/// Calls `work` with the head width as a compile-time constant.
template <typename Work>
auto with_head_dim(const DeltaShape& shape, const Work& work) {
  if (shape.head_dim == 128) return work(std::integral_constant<int, 128>{});
  if (shape.head_dim == 64) return work(std::integral_constant<int, 64>{});
  return work(std::integral_constant<int, 32>{});
}

// Prompt rows go in chunks that start at multiples of kChunk. A step's chunks are numbered span by span.

inline constexpr int kChunk = 16;
static_assert(kPromptAlignment % kChunk == 0);

constexpr int chunk_count(const SequenceSpan& span) {
  return span.rows == 0 ? 0 : ceil_div(span.position % kChunk + span.rows, kChunk);
}

/// A bf16 matrix [kRows, kChunk tokens], as the 8 x 8 blocks that load_matrices reads.
template <int kRows>
struct alignas(16) TokenTile {
  Bf16 halves[2][kRows][kChunk / 2];
};

/// All that one value head's chunk needs besides the state S with which it starts. With a column for each
/// token:
///
///   U = (values - S keys_in) solver
///   outputs = S queries + U readout
///   S = S diag(decay) + U keys_out^T
template <int kDim>
struct Chunk {
  TokenTile<kDim> keys_in;   // decayed from the chunk's start
  TokenTile<kDim> queries;   // likewise
  TokenTile<kDim> keys_out;  // decayed to the chunk's end
  TokenTile<kDim> values;
  TokenTile<kChunk> solver;
  TokenTile<kChunk> solver_remainder;  // what rounding took from it
  TokenTile<kChunk> readout;
  float decay[kDim];  // over the whole chunk
};

/// The consecutive chunks that are in scratch memory at one time.
struct Slab {
  std::byte* memory = nullptr;  // Chunk [value_heads, count]
  int first = 0;
  int count = 0;

  template <int kDim>
  [[nodiscard]] constexpr Chunk<kDim>* chunk(int value_head, int number) const {
    return static_cast<Chunk<kDim>*>(static_cast<void*>(memory)) + (value_head * count + number - first);
  }
};

}  // namespace bellows::cuda::delta
