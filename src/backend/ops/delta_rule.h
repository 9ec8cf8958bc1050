#pragma once

#include <algorithm>

#include "arch/shapes.h"
#include "backend/step.h"

namespace bellows {

/// See DeltaRule in arch/model.h for the shapes. Pointers are to device memory.
struct DeltaWeights {
  const float* conv = nullptr;
  const void* decay_up = nullptr;  // in the backend's operand elements; null without channel decay
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  const float* norm = nullptr;
};

/// A sequence's recurrent state, all fp32. Every row has a page for as long as the sequence lives. At
/// position 0 the contents are arbitrary and count as zeros.
struct DeltaCache {
  /// Row n is value head n's S [value, key], less the span's pending rows.
  Stream state;
  /// Row h is the last inputs of convolution head h, [conv_ring, head_dim]; position p is at p % conv_ring.
  Stream conv;
  /// Row n is value head n's log, [log_rows, 3, head_dim]: decay, k and u of each pending row.
  Stream log;
  int step_rows = 1;  // StepLimits::reply_rows_per_sequence
  int log_rows = 1;   // at least as many

  [[nodiscard]] constexpr int conv_ring() const { return step_rows + DeltaShape::kConvTaps - 1; }
};

/// Storing S costs as much as reading it, so short reply steps let up to this many rows gather in the log.
inline constexpr int kMostGatheredRows = 4;

/// How many of the span's pending rows are still in a log of `log_rows` after its step: all or none.
constexpr int rows_left_pending(int log_rows, RowClass row_class, const SequenceSpan& span) {
  const bool fits = span.pending + span.rows <= std::min(log_rows, +kMostGatheredRows);
  return row_class == RowClass::Reply && span.rows > 0 && fits ? span.pending : 0;
}

/// The whole mixer between its two projections. For each row and value head, in order of position:
///
///   q, k, v = silu(causal convolution of their projections)
///   k /= sqrt(sum k^2 + 1e-6);  q likewise, and by sqrt(head_dim)
///   a = decay_up (decay input), or the head's own decay input
///   decay = exp(decay_rate softplus(a + decay_bias)), with no lower bound
///   S = S diag(decay);  u = sigmoid(beta) (v - S k);  S += u k^T
///   out = N(S q; norm) silu(z)
///
/// First the span's pending rows are folded from the log into S, to the same bits as the pass that logged
/// them. That S is stored unless they are left pending. Prompt rows then advance the stored S. Reply rows
/// only join the log, so a row that is not committed needs no undo.
struct DeltaRuleOp {
  DeltaShape shape;
  DeltaWeights weights;
  DeltaCache cache;
  FloatRows projected;
  Operand out;
};

}  // namespace bellows
