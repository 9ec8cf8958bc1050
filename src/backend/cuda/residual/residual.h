#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/residual.h"

namespace bellows::cuda {

void norm(const Context& context, const StepView& step, const NormOp& op);
void cross_boundary(const Context& context, const StepView& step, const BoundaryOp& op);

}  // namespace bellows::cuda
