#pragma once

#include <memory>
#include <span>

#include "backend/cpu/context.h"
#include "backend/ops/linear.h"

namespace bellows::cpu {

/// A plain or gated product, at one precision.
class CpuLinear : public Linear {
 public:
  /// The output's rows are `stride` apart.
  virtual void apply(const Context& context, Rows input, float* out, ptrdiff_t stride) const = 0;
};

/// Leaves the matrices in their checkpoint, and so needs no memory.
std::unique_ptr<CpuLinear> load_exact_linear(const LinearSpec& spec);

}  // namespace bellows::cpu
