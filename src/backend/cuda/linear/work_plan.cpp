#include "backend/cuda/linear/work_plan.h"

#include <algorithm>

namespace bellows::cuda {
namespace {

/// In bytes: what a record must read, and as much again as its handling takes.
int64_t record_cost(const Panel& panel) { return panel.record_bytes() + 1024; }

}  // namespace

WorkPlan plan_work(std::span<const Panel> panels, int input_width, bool gated, int multiprocessors) {
  int64_t total = 0;
  for (const Panel& panel : panels) total += record_cost(panel) * panel.record_count(input_width);
  const int64_t blocks = std::min(multiprocessors, WorkPlan::kMaxBlocks);

  WorkPlan plan;
  int64_t spent = 0;
  int64_t current_share = -1;
  const size_t family = gated ? 2 : 1;
  for (size_t first = 0; first < panels.size(); first += family) {
    const size_t first_sibling = plan.pieces.size();
    size_t gate_siblings = 0;
    for (const Panel& panel : panels.subspan(first, family)) {
      gate_siblings = plan.pieces.size() - first_sibling;
      for (int record = 0; record < panel.record_count(input_width); ++record) {
        const int64_t share = (spent + record_cost(panel) / 2) * blocks / total;
        if (share != current_share) plan.first_pieces.push_back(static_cast<int32_t>(plan.pieces.size()));
        if (share != current_share || record == 0)
          plan.pieces.push_back({.panel = panel, .first_record = record});
        ++plan.pieces.back().records;
        current_share = share;
        spent += record_cost(panel);
      }
    }
    for (Piece& piece : std::span(plan.pieces).subspan(first_sibling)) {
      piece.first_sibling = static_cast<int32_t>(first_sibling);
      piece.siblings = static_cast<int16_t>(plan.pieces.size() - first_sibling);
      piece.gate_siblings = static_cast<int16_t>(gate_siblings);
    }
  }
  plan.first_pieces.push_back(static_cast<int32_t>(plan.pieces.size()));
  return plan;
}

}  // namespace bellows::cuda
