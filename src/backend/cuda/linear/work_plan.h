#pragma once

// How a product of reply rows is shared among the multiprocessors. All panels' records form one line, which
// is cut into equal shares, one for each block. The cuts depend on the matrices and the card but not on the
// number of rows, so a row's sums have the same order in every step.

#include <span>
#include <vector>

#include "backend/cuda/linear/layout.h"

namespace bellows::cuda {

/// A block's run of records within one panel.
struct alignas(16) Piece {
  Panel panel;
  int32_t first_record = 0;
  int32_t records = 0;

  // A piece leaves its sums in the slot with its own index. The pieces from `first_sibling` on add up to one
  // panel of the output, and whichever ends last adds them.
  int32_t first_sibling = 0;
  int16_t siblings = 0;
  int16_t gate_siblings = 0;  // if gated: how many of them, the first ones, belong to the gate

  /// Whether it writes the output itself, having nothing to be added to.
  [[nodiscard]] constexpr bool direct() const { return siblings == 1 && panel.whole_vectors(); }
};

struct WorkPlan {
  static constexpr int kMaxBlocks = 256;

  std::vector<Piece> pieces;
  std::vector<int32_t> first_pieces;  // [blocks + 1]

  static constexpr size_t max_pieces(size_t panels) { return panels + kMaxBlocks; }
};

/// If `gated`, the panels alternate between the gate's and the matching one of the other matrix.
WorkPlan plan_work(std::span<const Panel> panels, int input_width, bool gated, int multiprocessors);

}  // namespace bellows::cuda
