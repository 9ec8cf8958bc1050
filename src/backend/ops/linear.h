#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/ops/residual.h"
#include "checkpoint/stored_matrix.h"

namespace bellows {

/// Matrices that share an input, and so are applied in one pass. Their formats may differ.
///
///   plain   out = [W0 x | W1 x | ...]      Backend::project
///   gated   out = silu(W0 x) * W1 x        Backend::project_gated
struct LinearSpec {
  std::vector<StoredMatrix> matrices;
  bool gated = false;
  bool prompt_rows = true;  // false if it only ever sees reply rows, as the head does

  [[nodiscard]] int input_width() const { return matrices.front().cols(); }

  [[nodiscard]] int output_width() const {
    if (gated) return matrices.front().rows();
    int width = 0;
    for (const StoredMatrix& matrix : matrices) width += matrix.rows();
    return width;
  }
};

/// A LinearSpec in one backend's own layout.
class Linear {
 public:
  virtual ~Linear() = default;
};

/// From a mixer to its feed-forward: norm.addend = mixer_out(mixed), then the norm, then hidden =
/// gate_up(norm.out). A backend may put off the norm's scale, so norm.out is left undefined unless it is
/// kept.
struct HandOverOp {
  const Linear* mixer_out = nullptr;
  Operand mixed;
  NormOp norm;
  const Linear* gate_up = nullptr;
  Operand hidden;
  bool keeps_norm = false;
};

}  // namespace bellows
