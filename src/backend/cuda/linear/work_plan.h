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
  int16_t first_record = 0;
  int16_t records = 0;  // 0 in the pieces that pad a block's list

  // Siblings add up to one panel of the output. Each leaves its sums in a slot, and theirs are consecutive.
  int16_t slot = 0;
  int16_t first_slot = 0;
  int16_t siblings = 0;
  int16_t first_run = 0;  // they are added in two runs, of which the first is the gate's, if there is one
  bool gated = false;

  // Some of the siblings' blocks share the adding.
  int16_t adders = 0;
  int16_t adder = -1;  // this block's place among them, if it has one

  /// Whether it writes the output itself, having nothing to be added to.
  [[nodiscard]] constexpr bool direct() const { return siblings == 1 && panel.whole_vectors(); }
};

struct WorkPlan {
  static constexpr int kMaxBlocks = 192;
  static constexpr int kMaxSlots = 512;
  static constexpr int kMaxBlockPieces = 1024;  // they share a block's memory with at least one stage

  int blocks = 0;
  int block_pieces = 0;
  int slots = 0;
  std::vector<Piece> pieces;  // [blocks, block_pieces]
};

/// The panels are in order of their results. If two have the same results, the first is the second's gate.
WorkPlan plan_work(std::span<const Panel> panels, int input_width, int multiprocessors);

/// A bound on the size of WorkPlan::pieces, whatever the card.
size_t max_pieces(std::span<const Panel> panels, int input_width);

}  // namespace bellows::cuda
